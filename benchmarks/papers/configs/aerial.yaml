# RSSCN7, in a folder for each class. A phase's length counts in the steps of its size.
experiment: methods
protocols:
  reduced: &reduced
    precision: fp32
    task: scenes
    network: {model_name: resnet18.a1_in1k, pretrained: true}
    augmentation: {side: 64, padding: 6, flip: true}
    training: {batch_size: 32}  # The rest are the defaults of `anyangle train`.
    methods:
      plain:
        title: plain
        phases: [{length: 1}]
        tests: &plain_tests [as trained, ttach, Route(by=agreement)]
      long: {title: "plain, 4× the steps", phases: [{length: 4}], tests: *plain_tests}
      content: {title: content routing, phases: [{length: 1, recipes: [Route(by=content)]}]}
      max: {title: FME max, phases: [{length: 1, recipes: [FME]}]}
      mean: {title: FME mean, phases: [{length: 1, recipes: [FME(reduce=mean)]}]}
      short: {title: "FME max, ¼ of the steps", phases: [{length: 0.25, recipes: [FME]}]}
      pooled:
        title: FRPC with split dropout
        phases: [{length: 1, recipes: [FRPC, SDropout(p=0.2)]}]
      phases:
        title: "plain for 3× the steps, then FME mean for ¼"
        phases: [{length: 3}, {length: 0.25, recipes: [FME(reduce=mean)], training: {lr: 0.0002}}]
      each: {title: a loss on each of four views, phases: [{length: 1, copies: 4}], tests: [ttach]}
      two:
        title: "FME mean of two views, 2× the steps"
        phases: [{length: 2, recipes: ["FME(views=c2, reduce=mean)"]}]
        tests: [FME(reduce=mean)]
      eight:
        title: "FME mean of eight views, ½ the steps"
        phases: [{length: 0.5, recipes: ["FME(views=d4, reduce=mean)"]}]
    sizes:
      - {shots: 10, steps: 48, rows: &all [plain, long, content, max, mean, short, pooled, phases, each, two, eight]}
      - {shots: 100, steps: 128, rows: [plain, long, content, max, mean, short, pooled, phases]}
  full:
    <<: *reduced
    augmentation: {side: 128, padding: 12, flip: true}
    sizes:
      - {shots: 10, steps: 100, rows: *all}
      - {shots: 100, steps: 440, rows: *all}
