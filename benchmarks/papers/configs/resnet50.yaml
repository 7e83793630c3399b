# Table 2, for CUB-200. The paper does not give the image size, or say whether it starts from ImageNet's weights.
experiment: ensemble
protocols:
  full: &full
    precision: fp32
    network: {model_name: resnet50.a1_in1k, pretrained: true}
    images: {side: 224, in_memory: false}
    augmentation: {side: 224, padding: 16, flip: true}
    transforms: [A, B, C]
    reductions: [max, mean]
    training: &training
      {epochs: 200, batch_size: 128, optimiser: momentum, lr: 0.1, final_lr: 0.0001, warmup: 0.0,
       weight_decay: 0.0005, label_smoothing: 0.0}
    fine_tuning: {}
  reduced:
    <<: *full
    precision: bf16
    images: {side: 64, in_memory: false}
    augmentation: {side: 64, padding: 4, flip: true}
    training: {<<: *training, epochs: 4, batch_size: 32, lr: 0.02, warmup: 0.1}
    fine_tuning: {epochs: 1}
# The paper's top-1 % under A, B and C.
paper:
  cub200:
    baseline.none: [52.9, 50.07, 46.53]
    baseline.max: [68.78, 64.38, 60.44]
    baseline.mean: [62.7, 58.23, 54.68]
    augmented.none: [71.28, 70.87, 66.12]
    augmented.max: [72.78, 71.54, 67.64]
    augmented.mean: [74.65, 73.84, 69.05]
    fme.max: [77.51, 75.98, 72.66]
    fme.mean: [74.23, 73.8, 69.92]
