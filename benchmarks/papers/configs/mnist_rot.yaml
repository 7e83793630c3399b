# Table 4. `selection` compares settings on held-out training digits, and `reduced` has the best of them.
experiment: mnist_rot
paper:
  mnist_rot: {the paper: [98.96]}
protocols:
  full:
    precision: fp32
    digits: &digits {train: 12000, test: 50000}
    candidates:
      resnet18:
        network: {model_name: small_resnet18, in_chans: 1}
        xavier: true
        stages:
          ensemble:
            fme: {reduce: max}
            training:
              {epochs: 200, batch_size: 128, optimiser: momentum, lr: 0.1, final_lr: 0.0001, warmup: 0.0,
               weight_decay: 0.0005, label_smoothing: 0.0}
            test: {reduce: max, views: [c4]}
  selection:
    precision: bf16
    digits: *digits
    validation: 2000
    candidates:
      adamw:
        network: &network {model_name: digit_net, stages: [[32], [48, 48], [96, 96]], drop_rate: 0.1}
        augmentation: {jitter: 0.12}
        stages:
          plain:
            training: {epochs: 20, batch_size: 64, optimiser: adamw, lr: 0.005, weight_decay: 0.05}
            test: &means {reduce: mean, views: [c4, c8, c16]}
      muon:
        network: *network
        augmentation: {jitter: 0.12}
        stages:
          plain:
            training: &muon {epochs: 20, batch_size: 128, optimiser: muon, lr: 0.01, weight_decay: 0.05}
            test: *means
          ensemble:
            fme: {reduce: max}
            training: {epochs: 4, batch_size: 64, optimiser: muon, lr: 0.002, weight_decay: 0.05}
            test: {reduce: max, views: [c4, c8, c16]}
      polar:
        network: &polar {model_name: polar_net, stages: [[32], [48, 48], [96, 96]], hidden: 192, drop_rate: 0.1}
        augmentation: {jitter: 0.15, stretch: true}
        stages:
          plain:
            training: *muon
            test: {reduce: mean, views: [c4, c12]}
      elastic:
        network: *polar
        augmentation: {jitter: 0.15, stretch: true, elastic: 1.0}
        stages:
          plain:
            training: *muon
            test: {reduce: mean, views: [c4, c12]}
      mildly_elastic:
        network: *polar
        augmentation: &chosen {jitter: 0.15, stretch: true, elastic: 0.4}
        stages:
          plain:
            training: *muon
            test: {reduce: mean, views: [c4, c12]}
  reduced: &reduced
    precision: bf16
    digits: *digits
    candidates:
      mildly_elastic:
        network: *polar
        augmentation: *chosen
        stages:
          plain:
            training: {<<: *muon, epochs: 40}
            test: {reduce: mean, views: [c12]}
  # A control, in which the place of a digit says nothing of its angle.
  centred:
    <<: *reduced
    centred: true
