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
