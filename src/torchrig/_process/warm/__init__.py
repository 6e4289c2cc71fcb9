"""A fork server that outlives its runs, and the client that hands a run over to it."""
