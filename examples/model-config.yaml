# For torch-model-archiver; `tsllm build` writes its own.
continuousBatching: true
minWorkers: 1
maxWorkers: 1
batchSize: 64
maxBatchDelay: 1
startupTimeout: 1200

# tsllm's settings follow.
max_num_seqs: 64
