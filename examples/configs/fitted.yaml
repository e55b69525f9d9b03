routing_type: fitted
target_compute: 0.2
