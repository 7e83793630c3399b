# Table 3, for CIFAR-10, CIFAR-100 or SVHN. For SVHN's digits, set `flip` to false.
experiment: ensemble
protocols:
  full: &full
    precision: fp32
    network: {model_name: small_mobilenetv2}
    images: {side: 32}
    augmentation: {side: 32, padding: 4, flip: true}
    transforms: [A, B, C]
    reductions: [max, mean]
    training: &training
      {epochs: 200, batch_size: 128, optimiser: momentum, lr: 0.1, final_lr: 0.0001, warmup: 0.0,
       weight_decay: 0.0005, label_smoothing: 0.0}
    fine_tuning: {}
  reduced:
    <<: *full
    network: {model_name: small_mobilenetv2, width: 0.25, stem_stride: 2}
    training: {<<: *training, epochs: 4, warmup: 0.1}
    fine_tuning: {epochs: 1, lr: 0.05}
    fine_tune_images: 25000
