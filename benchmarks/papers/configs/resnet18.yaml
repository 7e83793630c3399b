# Table 2, for CIFAR-10, CIFAR-100 or SVHN. For SVHN's digits, set `flip` to false.
experiment: ensemble
protocols:
  full: &full
    precision: fp32
    network: {model_name: small_resnet18}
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
    precision: bf16
    network: {model_name: small_resnet18, width: 16, stem_stride: 2}
    training: {<<: *training, epochs: 8, warmup: 0.1}
    fine_tuning: {epochs: 1, lr: 0.05}
# The paper's top-1 % under A, B and C.
paper:
  cifar10:
    baseline.none: [55.18, 48.04, 40.35]
    baseline.max: [83.26, 67.9, 55.98]
    baseline.mean: [71.53, 57.3, 46.67]
    augmented.none: [88.82, 85.15, 79.29]
    augmented.max: [91.28, 87.9, 82.37]
    augmented.mean: [91.55, 88.28, 83.05]
    fme.max: [94.66, 91.86, 87.89]
    fme.mean: [94.08, 91.76, 87.68]
  cifar100:
    baseline.none: [43.07, 31.7, 24.67]
    baseline.max: [69.26, 46.08, 34.22]
    baseline.mean: [62.81, 40.88, 30.47]
    augmented.none: [65.05, 60.95, 52.91]
    augmented.max: [68.91, 64.26, 56.26]
    augmented.mean: [70.82, 66.37, 58.31]
    fme.max: [75.36, 71.13, 62.91]
    fme.mean: [75.26, 70.45, 62.98]
  svhn:
    baseline.none: [43.31, 42.81, 36.44]
    baseline.max: [67.23, 63.45, 52.74]
    baseline.mean: [67.47, 63.24, 52.6]
    augmented.none: [89.66, 87.41, 85.17]
    augmented.max: [91.44, 89.76, 87.68]
    augmented.mean: [91.73, 90.39, 88.43]
    fme.max: [92.41, 90.83, 88.7]
    fme.mean: [92.45, 91.29, 88.8]
