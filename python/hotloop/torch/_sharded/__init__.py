"""Work that ranks share. DTensors come here, and so do the calls of `hotloop.distributed`."""
