import pytest
from confluent_kafka.admin import ScramMechanism

from tests.deploy.security.acls import ROLES, binding
from tests.deploy.security.broker import SecureBroker


@pytest.fixture(scope="session")
def broker(kafka_is_installed, tmp_path_factory):
    with SecureBroker(tmp_path_factory.mktemp("secure-kafka")).running() as broker:
        broker.add_users([*ROLES, "tester"])
        broker.add_users(["tester"], ScramMechanism.SCRAM_SHA_256)
        broker.add_acls([binding("nobody", "topic", "nothing", "Describe")])  # To wait for the users.
        yield broker


@pytest.fixture
def brokers(broker):
    return broker.sasl_address
