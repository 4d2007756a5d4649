"""The processes that run simulated clients, on this machine or as Ray actors."""
