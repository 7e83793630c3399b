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
# The paper's top-1 % under A, B and C.
paper:
  cifar10:
    baseline.none: [50.47, 40.61, 36.4]
    baseline.max: [82.52, 59.36, 50.64]
    baseline.mean: [67.02, 46.1, 39.35]
    augmented.none: [75.75, 70.1, 68.89]
    augmented.max: [76.83, 71.2, 69.93]
    augmented.mean: [77.94, 72.17, 70.7]
    fme.max: [82.62, 76.28, 74.41]
    fme.mean: [85.56, 79.6, 74.89]
  cifar100:
    baseline.none: [37.44, 25.05, 19.81]
    baseline.max: [61.24, 36.03, 28.12]
    baseline.mean: [51.89, 31.17, 24.94]
    augmented.none: [58.66, 52.93, 45.73]
    augmented.max: [60.8, 54.27, 47.2]
    augmented.mean: [62.14, 55.36, 48.58]
    fme.max: [65.84, 59.48, 52.87]
    fme.mean: [64.83, 58.59, 52.34]
  svhn:
    baseline.none: [42.21, 41.67, 37.95]
    baseline.max: [78.26, 69.46, 62.29]
    baseline.mean: [73.69, 67.41, 59.21]
    augmented.none: [86.0, 85.27, 81.82]
    augmented.max: [86.56, 86.38, 82.45]
    augmented.mean: [87.73, 86.91, 83.44]
    fme.max: [89.68, 87.72, 84.65]
    fme.mean: [89.18, 84.45, 84.24]
