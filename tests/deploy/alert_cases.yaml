# Forty minutes of samples, a minute apart, in promtool's notation, and the one alert that fires at their end.
- when: all is well enough, on two replicas
  fires: nothing
  series:
    kv_coordinator_ready{instance="a"}: 1x40
    kv_coordinator_ready{instance="b"}: 0x40
    kv_coordinator_instance_state{model="m",engine_instance="e",state="serving"}: 1x40
    kv_coordinator_instance_state{model="m",engine_instance="f",state="down"}: 0x37 1x2
    kv_coordinator_instance_state{model="m",engine_instance="g",state="cordoned"}: 1x40
    kv_coordinator_instance_info{model="m",engine_instance="e",token_source="local"}: 1x40
    kv_coordinator_requests_total{model="m",status="200"}: 0+100x40
    kv_coordinator_requests_total{model="m",status="400"}: 0+100x40
    kv_coordinator_requests_total{model="m",status="499"}: 0+100x40
    kv_coordinator_requests_total{model="m",status="502"}: 0+1x40
    kv_coordinator_queue_seconds_bucket{model="m",le="1"}: 0+95x40
    kv_coordinator_queue_seconds_bucket{model="m",le="20"}: 0+100x40
    kv_coordinator_queue_seconds_bucket{model="m",le="+Inf"}: 0+100x40
    kv_coordinator_conductor_up{conductor="c"}: 1x40
    kv_coordinator_placements_total{model="m",reason="cache_hit"}: 0+100x40
    kv_coordinator_fallbacks_total{reason="tokenize_failed"}: 0+2x40
    kv_coordinator_rank_silent{model="m",engine_instance="e",dp_rank="0"}: 0x40
    # Only a tenth of the replies report their usage.
    kv_coordinator_prompt_tokens_total{model="m"}: 0+1000x40
    kv_coordinator_predicted_cached_tokens_total{model="m"}: 0+800x40
    kv_coordinator_reported_prompt_tokens_total{model="m"}: 0+100x40
    kv_coordinator_reported_cached_tokens_total{model="m"}: 0+75x40
    kv_coordinator_event_gaps_total{model="m",engine_instance="e",dp_rank="0"}: 0x25 1x14
    kv_coordinator_process_restarts_total{process="front_end"}: 0x35 1x4
    kv_coordinator_config_reload_failed: 0x40
    kv_coordinator_kubernetes_watch_up{model="m"}: 1x40
    kv_coordinator_kubernetes_pods{model="m",state="joined"}: 2x40
    kv_coordinator_kubernetes_pods{model="m",state="not_ready"}: 0x20 1x19
- when: the engines do not report cached tokens
  fires: nothing
  series:
    kv_coordinator_instance_state{model="m",state="serving"}: 1x40
    kv_coordinator_prompt_tokens_total{model="m"}: 0+1000x40
    kv_coordinator_predicted_cached_tokens_total{model="m"}: 0+800x40
    kv_coordinator_reported_prompt_tokens_total{model="m"}: 0x40
    kv_coordinator_reported_cached_tokens_total{model="m"}: 0x40
- when: scrapes fail
  fires: KvCoordinatorDown
  series:
    up{job="kv-coordinator"}: 1x30 0x9
- when: the last target has gone
  fires: KvCoordinatorDown
  series:
    up{job="kv-coordinator"}: 1x20 stale
- when: no replica is ready
  fires: KvCoordinatorNotReady
  series:
    kv_coordinator_ready{instance="a"}: 0x40
    kv_coordinator_ready{instance="b"}: 1x30 0x9
- when: one of two models has no serving instance
  fires: KvCoordinatorModelUnserved
  series:
    kv_coordinator_instance_state{model="m",state="serving"}: 1x30 0x9
    kv_coordinator_instance_state{model="n",state="serving"}: 1x40
- when: a model has lost all its pods, and so all its instances' series
  fires: KvCoordinatorModelUnserved
  series:
    kv_coordinator_instance_state{model="m",state="serving"}: 1x30 stale
    kv_coordinator_prompt_tokens_total{model="m"}: 500x40
- when: an idle model has been scaled to zero
  fires: nothing
  series:
    kv_coordinator_desired_instances{model="m",role="mixed"}: 0x40
    kv_coordinator_prompt_tokens_total{model="m"}: 500x40
- when: one request in twenty fails
  fires: KvCoordinatorErrors
  series:
    kv_coordinator_requests_total{model="m",status="200"}: 0+95x40
    kv_coordinator_requests_total{model="m",status="503"}: 0+5x40
- when: two replicas see one instance tripped, which is one alert
  fires: KvCoordinatorInstanceDown
  series:
    kv_coordinator_instance_state{instance="a",model="m",engine_instance="e",state="tripped"}: 1x40
    kv_coordinator_instance_state{instance="b",model="m",engine_instance="e",state="tripped"}: 1x40
- when: half of the requests queue for long
  fires: KvCoordinatorQueueing
  series:
    kv_coordinator_queue_seconds_bucket{model="m",le="1"}: 0+50x40
    kv_coordinator_queue_seconds_bucket{model="m",le="20"}: 0+100x40
    kv_coordinator_queue_seconds_bucket{model="m",le="+Inf"}: 0+100x40
- when: the conversations need twice the cache
  fires: KvCoordinatorWorkingSetTooLarge
  series:
    kv_coordinator_working_set_ratio{model="m"}: 2x40
- when: the caches are full and nobody waits for room
  fires: nothing
  series:
    kv_coordinator_working_set_ratio{model="m"}: 1x40
- when: one replica cannot reach the standby
  fires: KvCoordinatorConductorDown
  series:
    kv_coordinator_conductor_up{instance="a",conductor="standby"}: 1x40
    kv_coordinator_conductor_up{instance="b",conductor="standby"}: 0x40
- when: a fifth of the requests are not tokenized
  fires: KvCoordinatorRoutingBlind
  series:
    kv_coordinator_placements_total{model="m",reason="cache_hit"}: 0+80x40
    kv_coordinator_placements_total{model="m",reason="no_tokens"}: 0+20x40
    kv_coordinator_fallbacks_total{reason="no_tokenizer"}: 0+20x40
- when: two ranks of one instance are silent, which is one alert
  fires: KvCoordinatorSilentRanks
  series:
    kv_coordinator_rank_silent{model="m",engine_instance="e",dp_rank="4"}: 1x40
    kv_coordinator_rank_silent{model="m",engine_instance="e",dp_rank="5"}: 1x40
- when: predicted hits do not happen
  fires: KvCoordinatorHitsMissing
  series:
    kv_coordinator_instance_state{model="m",state="serving"}: 1x40
    kv_coordinator_prompt_tokens_total{model="m"}: 0+1000x40
    kv_coordinator_predicted_cached_tokens_total{model="m"}: 0+800x40
    kv_coordinator_reported_prompt_tokens_total{model="m"}: 0+1000x40
    kv_coordinator_reported_cached_tokens_total{model="m"}: 0+200x40
- when: the engine's tokenizer is in use
  fires: KvCoordinatorTokenizerDisagrees
  series:
    kv_coordinator_instance_info{model="m",engine_instance="e",token_source="engine"}: 1x40
- when: there is a gap every minute
  fires: KvCoordinatorEventsLost
  series:
    kv_coordinator_event_gaps_total{model="m",engine_instance="e",dp_rank="0"}: 0+1x40
- when: a front end dies every minute
  fires: KvCoordinatorProcessRestarts
  series:
    kv_coordinator_process_restarts_total{process="front_end"}: 0x34 1+1x5
- when: a reload was refused
  fires: KvCoordinatorReloadRefused
  series:
    kv_coordinator_config_reload_failed: 0x30 1x9
- when: one replica has not reloaded
  fires: KvCoordinatorReplicasDiffer
  series:
    kv_coordinator_replica_conflicts: 1x40
- when: the API server is away
  fires: KvCoordinatorPodWatchDown
  series:
    kv_coordinator_kubernetes_watch_up{model="m"}: 1x30 0x9
- when: a pod has a bad label
  fires: KvCoordinatorPodsLeftOut
  series:
    kv_coordinator_kubernetes_pods{model="m",state="invalid"}: 1x40
