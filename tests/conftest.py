from hypothesis import HealthCheck, settings

# Seeded, and untimed: the first example of a test compiles its kernels.
settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
