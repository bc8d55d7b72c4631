from hypothesis import HealthCheck, settings

# The same few examples every time. `--hypothesis-profile=search` draws many new ones.
settings.register_profile(
    "quick",
    max_examples=100,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "search", settings.get_profile("quick"), max_examples=5000, derandomize=False
)
if settings.get_current_profile_name() != "search":
    settings.load_profile("quick")
