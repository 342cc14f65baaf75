"""Tools on top of torch that know nothing of RL: nests, devices, threads and keyed draws."""
