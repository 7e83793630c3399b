experiment: mnist_rot
protocols:
  selection:
    precision: bf16
    digits: &digits {train: 12000, test: 50000}
    validation: 2000
    candidates:
      adamw:
        network: &network {model_name: digit_net, stages: [[32], [48, 48], [96, 96]], drop_rate: 0.1}
        jitter: 0.12
        stages:
          plain:
            training: {epochs: 20, batch_size: 64, optimiser: adamw, lr: 0.005, weight_decay: 0.05}
            test: &means {reduce: mean, views: [c4, c8, c16]}
      muon:
        network: *network
        jitter: 0.12
        stages:
          plain:
            training: {epochs: 20, batch_size: 128, optimiser: muon, lr: 0.01, weight_decay: 0.05}
            test: *means
          ensemble:
            fme: {reduce: max}
            training: {epochs: 4, batch_size: 64, optimiser: muon, lr: 0.002, weight_decay: 0.05}
            test: {reduce: max, views: [c4, c8, c16]}
