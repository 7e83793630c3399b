# Table 4. `selection` compares settings on held-out training digits, and `reduced` trains the best of them for longer.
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
        fme: {reduce: max}
        training:
          {epochs: 200, batch_size: 128, optimiser: momentum, lr: 0.1, final_lr: 0.0001, warmup: 0.0,
           weight_decay: 0.0005, label_smoothing: 0.0}
        test: {reduce: max, views: [c4]}
  selection: &selection
    precision: bf16
    digits: *digits
    validation: 4000
    candidates:
      narrow: &narrow
        network: {model_name: digit_net, stem: 32, stages: [[48, 48], [96, 96], [192]], drop_rate: 0.1}
        augmentation: {stretch: 0.1, bend: 0.7}
        fme: {reduce: max}
        training: &training {epochs: 18, batch_size: 64, optimiser: muon, lr: 0.01, weight_decay: 0.05}
        test: {reduce: max, views: [c4, c12]}
      mean:
        <<: *narrow
        fme: {reduce: mean}
        test: &mean {reduce: mean, views: [c4, c12]}
      # As many passes, in as many steps.
      plain:
        <<: *narrow
        fme: null
        training: {<<: *training, epochs: 72, batch_size: 256}
        test: *mean
      longer:
        <<: *narrow
        augmentation: {stretch: 0.15, bend: 1.0}
        training: {<<: *training, epochs: 45}
      wide: &wide
        <<: *narrow
        network: {model_name: digit_net, stem: 48, stages: [[64, 64], [128, 128, 128], [256]], drop_rate: 0.1}
  reduced:
    precision: bf16
    digits: *digits
    candidates:
      wide:
        <<: *wide
        training: {<<: *training, epochs: 30}
  # A control, in which the place of a digit says nothing of its angle.
  centred:
    <<: *selection
    centred: true
    candidates: {narrow: *narrow}
