node_prefix "" { policy = "write" }
service_prefix "" { policy = "write" intentions = "write" }
acl = "write"
peering = "read"
mesh = "write"
