"""`kv-conductor`, whose default policy chooses ranks as usual but sends every request at once."""

from coordinator.conductor.cli import main
from coordinator.scheduler.policies.predicted_latency import PredictedLatency

if __name__ == "__main__":
    assert PredictedLatency.queues
    PredictedLatency.queues = False
    main()
