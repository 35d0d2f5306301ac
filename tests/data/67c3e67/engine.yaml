version: 1
memory: 64MiB
store: [memory, kv]
store_timeout: 30
transfer: redis://127.0.0.1:6379/2
transfer_timeout: 12.5
compile: true
