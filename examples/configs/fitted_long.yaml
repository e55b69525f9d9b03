routing_type: fitted
target_compute: 0.3
epochs: 30
