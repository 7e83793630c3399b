# The 30 slices of ISBI 2012, as `images/0.png` and `masks/0.png`. The score is the mean IoU of the two classes.
experiment: methods
protocols:
  full: &full
    precision: bf16
    task: membranes
    score: iou
    side: 512
    training_crop: 192
    test_crop: 512
    network: {encoder_name: tu-resnet18, encoder_weights: true}
    training: {batch_size: 8}
    rates: [0.001, 0.003]
    methods:
      plain: {title: plain, tests: [as trained, ttach, FME]}
      long: {title: "plain, 4× the steps", length: 4, tests: [as trained, ttach, FME, Route(by=content)]}
      content: {title: content routing, recipes: [Route(by=content)]}
      encoder: {title: an FME encoder, network: {encoder_name: tu-resnet18_fme}}
      whole: {title: FME around the whole, recipes: [FME]}
      last: {title: FME around the whole in the last quarter, recipes: [FME], training: {ensemble_share: 0.25}}
    sizes:
      - {shots: 21, steps: 300, rows: &all [plain, long, content, encoder, whole, last]}
  reduced:
    <<: *full
    precision: fp32
    rates: [0.001]
    training_crop: 96
    test_crop: 256
    sizes:
      - {shots: 21, steps: 80, rows: *all}
