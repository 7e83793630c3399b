# The 30 slices of ISBI 2012, as `images/0.png` and `masks/0.png`. The score is the mean IoU of the two classes.
experiment: methods
protocols:
  reduced: &reduced
    precision: fp32
    task: membranes
    score: iou
    side: 512
    training_crop: 96
    test_crop: 256
    network: {encoder_name: tu-resnet18, encoder_weights: true}
    training: {batch_size: 8}
    methods:
      plain:
        title: plain
        phases: [{length: 1}]
        tests: &plain_tests [as trained, ttach, FME]
      long: {title: "plain, 4× the steps", phases: [{length: 4}], tests: *plain_tests}
      encoder: {title: an FME encoder, network: {encoder_name: tu-resnet18_fme}, phases: [{length: 1}]}
      whole: {title: FME around the whole, phases: [{length: 1, recipes: [FME]}]}
      content: {title: content routing, phases: [{length: 1, recipes: [Route(by=content)]}]}
    sizes:
      - {shots: 21, steps: 80, rows: &all [plain, long, encoder, whole, content]}
  full:
    <<: *reduced
    training_crop: 256
    test_crop: 512
    sizes:
      - {shots: 21, steps: 500, rows: *all}
