# Table 5, for CIFAR-10 or CIFAR-100. The paper names neither the network's size nor RandAugment's settings.
experiment: ensemble
protocols:
  full: &full
    precision: fp32
    network: {model_name: small_wide_resnet, depth: 28, widen: 10}
    images: {side: 32}
    augmentation: {side: 32, padding: 4, flip: true, randaugment: 5}
    transforms: [B]
    reductions: [max]
    training: &training
      {epochs: 200, batch_size: 128, optimiser: momentum, lr: 0.1, final_lr: 0.0001, warmup: 0.0,
       weight_decay: 0.0005, label_smoothing: 0.0}
    fine_tuning: {}
  reduced:
    <<: *full
    precision: bf16
    network: {model_name: small_wide_resnet, depth: 10, widen: 2, stem_stride: 2}
    training: {<<: *training, epochs: 5, warmup: 0.1}
    fine_tuning: {epochs: 1, lr: 0.05}
# The paper's top-1 %, which it has only under B.
paper:
  cifar10:
    augmented.none: [null, 90.74, null]
    augmented.max: [null, 91.68, null]
    augmented.mean: [null, 91.93, null]
    fme.max: [null, 93.59, null]
  cifar100:
    augmented.none: [null, 72.07, null]
    augmented.max: [null, 73.51, null]
    augmented.mean: [null, 74.67, null]
    fme.max: [null, 77.5, null]
