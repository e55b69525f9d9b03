routing_type: topk
