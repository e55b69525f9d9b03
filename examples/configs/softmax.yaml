routing_type: softmax
target_compute: 0.3
lambda_compute: 1.0
lambda_lr: 0.3
