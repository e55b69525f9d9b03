routing_type: dense
