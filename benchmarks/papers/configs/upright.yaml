# Where rotate-pooling should help most: few digits, trained upright and tested turned. As in the paper, three layers
# pool, on maps of about 13×13 cells, and the filters are chosen at random.
experiment: methods
protocols:
  reduced:
    precision: fp32
    task: digits
    most: 5000
    network: {model_name: digit_net, stem: 24, stages: [[32, 32, 32, 32]], drop_rate: 0.2}
    training: {batch_size: 32, transform: none}
    rates: [0.01]
    methods:
      plain: {title: split dropout, recipes: [SDropout], tests: [as trained, ttach]}
      frpc: {title: with FRPC, recipes: [SDropout, FRPC(select=random)]}
      half: {title: "with RPC, half", recipes: [SDropout, "RPC(rotate=0.5, select=random)"]}
      all: {title: "with RPC, all", recipes: [SDropout, "RPC(rotate=1.0, select=random)"]}
    sizes:
      - {shots: 50, steps: 400, rows: [plain, frpc, half, all]}
