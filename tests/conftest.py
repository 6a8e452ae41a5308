import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from support import Service, eventually
from support.document import check_reply

pytest_plugins = ["support.c", "support.files", "support.frameworks", "support.peers"]

# What `make test` leaves to `make test-slow`: the start of a test's id, below tests/.
SLOW = (
    # Sweeps, and long runs.
    "api/test_http_crashes.py",
    "api/test_openapi.py",
    "client/test_async_queues.py::test_waiting_calls_outlast",
    "channels/test_channels_faults.py::test_stopped_and_killed",
    "client/test_workloads_queues.py::test_each_item_goes_to_one_of_many",
    "control/test_retries.py::test_every_request_of_every_operation",
    "formats/test_files_fuzz.py",
    "inventory/",
    "native/test_protections.py",
    "plasma/test_plasma.py::test_a_subscriber_that_has_missed",
    "snapshots/",
    "store/test_crashes.py",
    "store/test_failures.py",
    "store/test_model.py",
    "store/test_soak.py",
    # Filling memory, or measuring it.
    "api/test_http.py::test_2_gib",
    "api/test_http_tables.py::test_a_few_rows",
    "client/test_workloads_queues.py::test_memory_is_flat",
    "client/test_workloads_workers.py",
    "formats/test_files_explosive.py",
    "formats/test_files_memory.py",
    "formats/test_sources_urls.py::test_memory",
    "store/test_budget.py",
    "store/test_memory.py",
    "store/test_resources.py",
    # Other users, several machines, a browser, a framework or an installation.
    "api/test_browser_origins.py",
    "api/test_console.py",
    "api/test_console_docs.py",
    "api/test_typescript.py",
    "c/",
    "client/test_typing.py",
    "control/test_access.py",
    "control/test_credentials.py",
    "formats/test_files_whole_tables.py::test_files_of_pandas",
    "formats/test_files_whole_tables.py::test_frames_are_saved",
    "formats/test_sources_urls.py::test_object_stores",
    "frameworks/test_dask.py",
    "frameworks/test_frameworks.py",
    "frameworks/test_frameworks_frames.py::test_datasets",
    "frameworks/test_frameworks_jax.py",
    "frameworks/test_frameworks_tensorflow.py",
    "frameworks/test_frameworks_torch.py",
    "frameworks/test_pickled_objects.py",
    "frameworks/test_state_dicts.py",
    "peers/",
    "plasma/test_plasma_command.py",
    "project/test_examples.py",
    "project/test_package.py::test_installed",
)

# Slow tests that CI has no time for. TESTS_BRIEF=1 skips them.
LONG = (
    "api/test_console_docs.py",
    "api/test_openapi.py::test_replies_fit",
    "client/test_typing.py",
    "client/test_workloads_queues.py::test_memory_is_flat",
    "formats/test_files_fuzz.py",
    "frameworks/test_frameworks.py::test_a_process_exits",
    "project/test_examples.py::test_four_web_workers",
    "project/test_package.py::test_installed_outside_the_checkout[wheel]",
    "store/test_soak.py",
)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=200,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Tests never see the settings or the store of whoever runs them, apart from the choice of path.
for variable in {name for name in os.environ if name.startswith("TENSORLIB_")} - {"TENSORLIB_PURE"}:
    del os.environ[variable]
os.environ["TENSORLIB_STORE"] = "/nonexistent/tensorlib"


@pytest.hookimpl(tryfirst=True)  # before -m and -k choose
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(SLOW):
            item.add_marker(pytest.mark.slow)
        if os.environ.get("TESTS_BRIEF") and item.nodeid.removeprefix("tests/").startswith(LONG):
            item.add_marker(pytest.mark.skip(reason="TESTS_BRIEF is set"))


@pytest.fixture(scope="session")
def shared_service():
    """One service with HTTP, for tests that leave it running. Use it through `store` or `http`."""
    with Service("--capacity", "6GiB", http=True) as service:
        yield service
        assert "Traceback" not in service.log


@pytest.fixture
def store(shared_service):
    """A client of the shared service, with no names in it."""
    with shared_service.connect() as client:
        yield client
        for name in client.list():
            client.delete(name, missing_ok=True)


@pytest.fixture
def http(shared_service, store):
    """An httpx client of the same service, with the token. Its replies must be as declared."""
    hooks = {"response": [lambda reply: check_reply(shared_service, reply)]}
    with shared_service.http(event_hooks=hooks) as client:
        yield client
    # An idle service collects no garbage, so a mapping caught in a cycle would stay for ever.
    eventually(lambda: "/objects/" not in Path(f"/proc/{shared_service.pid}/maps").read_text(), 5)


@pytest.fixture
def serve():
    """Start a service of the test's own: serve("--capacity", "8MiB", http=True)."""
    services = []

    def start(*options, **more):
        services.append(Service(*options, **more))
        return services[-1].start()

    yield start
    for service in services:
        service.close()


@pytest.fixture
def shm_path():
    """An empty directory on tmpfs."""
    path = Path(tempfile.mkdtemp(prefix="tensorlib-test-", dir="/dev/shm"))
    yield path
    shutil.rmtree(path, ignore_errors=True)
