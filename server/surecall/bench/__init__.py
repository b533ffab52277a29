"""The benchmarks. `surecall bench` observes a server only through its HTTP API."""
