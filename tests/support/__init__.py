"""What the tests share: the accuracy rule, the backends and the inputs."""
