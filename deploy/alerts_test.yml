# For `promtool test rules`. In each case the instance "sick" must fire, and no other.
rule_files: [alerts.yml]
tests:
  - name: a fallback of eviction, but not its switch
    interval: 1m
    input_series:
      - {series: 'sglang:mla_eviction_fallback{instance="sick"}', values: 0 0 1 1}
      - {series: 'sglang:mla_eviction_fallback{instance="off"}', values: 0x3}
      - {series: 'sglang:mla_eviction_active{instance="off"}', values: 0x3}
    alert_rule_test:
      - {eval_time: 1m, alertname: MLAEvictionFellBack}
      - eval_time: 3m
        alertname: MLAEvictionFellBack
        exp_alerts:
          - exp_labels: {instance: sick, severity: warning}
            exp_annotations:
              summary: A bug stopped the policy, and LRU evicts. Report the log, and restart.

  - name: a fallback of admission, but not its switch
    interval: 1m
    input_series:
      - {series: 'sglang:mla_admission_fallback{instance="sick"}', values: 0 0 1 1}
      - {series: 'sglang:mla_admission_fallback{instance="off"}', values: 0x3}
      - {series: 'sglang:mla_admission_active{instance="off"}', values: 0x3}
    alert_rule_test:
      - {eval_time: 1m, alertname: MLAAdmissionFellBack}
      - eval_time: 3m
        alertname: MLAAdmissionFellBack
        exp_alerts:
          - exp_labels: {instance: sick, severity: warning}
            exp_annotations:
              summary: A bug stopped admission. Report the log, and switch it on or off.

  - name: a mismatch that lasts
    interval: 1m
    input_series:
      - {series: 'sglang:mla_latent_mismatch_bytes{instance="sick"}', values: 4096x8}
      - {series: 'sglang:mla_latent_mismatch_bytes{instance="transfers"}', values: 0 9 9 9 0 9 9 9 9}
      - {series: 'sglang:mla_latent_mismatch_bytes{instance="no census"}', values: NaN NaN NaN NaN NaN NaN NaN NaN NaN}
    alert_rule_test:
      - {eval_time: 4m, alertname: MLAPagesMismatch}
      - eval_time: 8m
        alertname: MLAPagesMismatch
        exp_alerts:
          - exp_labels: {instance: sick, severity: critical}
            exp_annotations:
              summary: KV pages have leaked or have two owners. Run the audit.

  - name: a loss to LRU
    interval: 1m
    input_series:
      - {series: 'sglang:mla_prompt_flops_total{instance="sick"}', values: 0+100x99}
      - {series: 'sglang:mla_saved_flops_total{instance="sick", cache="lru_with_host"}', values: 0+50x99}
      - {series: 'sglang:mla_saved_flops_total{instance="sick", cache="actual_with_host"}', values: 0+47x99}
      - {series: 'sglang:mla_eviction_age_seconds_count{instance="sick"}', values: 0+100x99}
      - {series: 'sglang:mla_eviction_active{instance="sick"}', values: 1x99}
      - {series: 'sglang:mla_prompt_flops_total{instance="within the guard"}', values: 0+100x99}
      - {series: 'sglang:mla_saved_flops_total{instance="within the guard", cache="lru_with_host"}', values: 0+50x99}
      - {series: 'sglang:mla_saved_flops_total{instance="within the guard", cache="actual_with_host"}', values: 0+49x99}
      - {series: 'sglang:mla_eviction_age_seconds_count{instance="within the guard"}', values: 0+100x99}
      - {series: 'sglang:mla_eviction_active{instance="within the guard"}', values: 1x99}
      - {series: 'sglang:mla_prompt_flops_total{instance="quiet"}', values: 0+100x99}
      - {series: 'sglang:mla_saved_flops_total{instance="quiet", cache="lru_with_host"}', values: 0+50x99}
      - {series: 'sglang:mla_saved_flops_total{instance="quiet", cache="actual_with_host"}', values: 0+47x99}
      - {series: 'sglang:mla_eviction_age_seconds_count{instance="quiet"}', values: 0+1x99}
      - {series: 'sglang:mla_eviction_active{instance="quiet"}', values: 1x99}
      - {series: 'sglang:mla_prompt_flops_total{instance="observing"}', values: 0+100x99}
      - {series: 'sglang:mla_saved_flops_total{instance="observing", cache="lru_with_host"}', values: 0+50x99}
      - {series: 'sglang:mla_saved_flops_total{instance="observing", cache="actual_with_host"}', values: 0+47x99}
      - {series: 'sglang:mla_eviction_age_seconds_count{instance="observing"}', values: 0+100x99}
      - {series: 'sglang:mla_eviction_active{instance="observing"}', values: 0x99}
    alert_rule_test:
      - {eval_time: 30m, alertname: MLAEvictionBehindLRU}
      - eval_time: 90m
        alertname: MLAEvictionBehindLRU
        exp_alerts:
          - exp_labels: {instance: sick, severity: warning}
            exp_annotations:
              summary: LRU would save more. Set mla_eviction_learned to 0, and compare.

  - name: thrashing, also with admission on that holds nothing
    interval: 1m
    input_series:
      - {series: 'sglang:mla_prompt_flops_total{instance="sick"}', values: 0+100x40}
      - {series: 'sglang:mla_saved_flops_total{instance="sick", cache="actual_with_host"}', values: 0+20x40}
      - {series: 'sglang:mla_saved_flops_total{instance="sick", cache="never_evict"}', values: 0+70x40}
      - {series: 'sglang:num_queue_reqs{instance="sick"}', values: 9x40}
      - {series: 'sglang:mla_eviction_active{instance="sick"}', values: 1x40}
      - {series: 'sglang:mla_admission_active{instance="sick"}', values: 1x40}
      - {series: 'sglang:mla_admission_held_requests{instance="sick"}', values: 0x40}
      - {series: 'sglang:mla_prompt_flops_total{instance="new work"}', values: 0+100x40}
      - {series: 'sglang:mla_saved_flops_total{instance="new work", cache="actual_with_host"}', values: 0+20x40}
      - {series: 'sglang:mla_saved_flops_total{instance="new work", cache="never_evict"}', values: 0+50x40}
      - {series: 'sglang:num_queue_reqs{instance="new work"}', values: 9x40}
      - {series: 'sglang:mla_eviction_active{instance="new work"}', values: 1x40}
      - {series: 'sglang:mla_admission_held_requests{instance="new work"}', values: 0x40}
      - {series: 'sglang:mla_prompt_flops_total{instance="no queue"}', values: 0+100x40}
      - {series: 'sglang:mla_saved_flops_total{instance="no queue", cache="actual_with_host"}', values: 0+20x40}
      - {series: 'sglang:mla_saved_flops_total{instance="no queue", cache="never_evict"}', values: 0+70x40}
      - {series: 'sglang:num_queue_reqs{instance="no queue"}', values: 0x40}
      - {series: 'sglang:mla_eviction_active{instance="no queue"}', values: 1x40}
      - {series: 'sglang:mla_admission_held_requests{instance="no queue"}', values: 0x40}
      - {series: 'sglang:mla_prompt_flops_total{instance="observing"}', values: 0+100x40}
      - {series: 'sglang:mla_saved_flops_total{instance="observing", cache="actual_with_host"}', values: 0+20x40}
      - {series: 'sglang:mla_saved_flops_total{instance="observing", cache="never_evict"}', values: 0+70x40}
      - {series: 'sglang:num_queue_reqs{instance="observing"}', values: 9x40}
      - {series: 'sglang:mla_eviction_active{instance="observing"}', values: 0x40}
      - {series: 'sglang:mla_admission_held_requests{instance="observing"}', values: 0x40}
      - {series: 'sglang:mla_prompt_flops_total{instance="admitting"}', values: 0+100x40}
      - {series: 'sglang:mla_saved_flops_total{instance="admitting", cache="actual_with_host"}', values: 0+20x40}
      - {series: 'sglang:mla_saved_flops_total{instance="admitting", cache="never_evict"}', values: 0+70x40}
      - {series: 'sglang:num_queue_reqs{instance="admitting"}', values: 9x40}
      - {series: 'sglang:mla_eviction_active{instance="admitting"}', values: 1x40}
      - {series: 'sglang:mla_admission_held_requests{instance="admitting"}', values: 1x40}
    alert_rule_test:
      - {eval_time: 10m, alertname: MLAPoolThrashing}
      - eval_time: 30m
        alertname: MLAPoolThrashing
        exp_alerts:
          - exp_labels: {instance: sick, severity: warning}
            exp_annotations:
              summary: Most prefill is redone, and requests queue. Switch admission on where it is supported, or add memory.

  - name: long holds
    interval: 1m
    input_series:
      - {series: 'sglang:mla_admission_oldest_wait_seconds{instance="sick"}', values: 0+60x40}
      - {series: 'sglang:mla_admission_max_hold_seconds{instance="sick"}', values: 0x40}
      - {series: 'sglang:mla_admission_oldest_wait_seconds{instance="one burst"}', values: 0x20 0+60x8 0x11}
      - {series: 'sglang:mla_admission_max_hold_seconds{instance="one burst"}', values: 0x40}
      - {series: 'sglang:mla_admission_oldest_wait_seconds{instance="within its bound"}', values: 400x40}
      - {series: 'sglang:mla_admission_max_hold_seconds{instance="within its bound"}', values: 600x40}
    alert_rule_test:
      - {eval_time: 10m, alertname: MLALongHolds}
      - eval_time: 30m
        alertname: MLALongHolds
        exp_alerts:
          - exp_labels: {instance: sick, severity: warning}
            exp_annotations:
              summary: New contexts wait over five minutes. Set max_hold_s, or add ranks or a host tier.

  - name: a backlog of prefill
    interval: 1m
    input_series:
      - {series: 'sglang:mla_admission_queued_prefill_seconds{instance="sick"}', values: 0x10 150x29}
      - {series: 'sglang:mla_admission_max_hold_seconds{instance="sick"}', values: 270x40}
      - {series: 'sglang:mla_admission_queued_prefill_seconds{instance="one burst"}', values: 0x25 250 150 0x12}
      - {series: 'sglang:mla_admission_max_hold_seconds{instance="one burst"}', values: 270x40}
      - {series: 'sglang:mla_admission_queued_prefill_seconds{instance="long bound"}', values: 150x40}
      - {series: 'sglang:mla_admission_max_hold_seconds{instance="long bound"}', values: 600x40}
      - {series: 'sglang:mla_admission_queued_prefill_seconds{instance="no bound"}', values: 1x40}
      - {series: 'sglang:mla_admission_max_hold_seconds{instance="no bound"}', values: 0x40}
    alert_rule_test:
      - {eval_time: 10m, alertname: MLAPrefillBacklog}
      - eval_time: 30m
        alertname: MLAPrefillBacklog
        exp_alerts:
          - exp_labels: {instance: sick, severity: warning}
            exp_annotations:
              summary: Prefilling the queue would take over half of the bound on a wait. Add replicas or a host tier.

  - name: an overrun bound, and placement's fallback
    interval: 1m
    input_series:
      - {series: 'sglang:mla_admission_overrun{instance="sick"}', values: 1x40}
      - {series: 'sglang:mla_admission_overrun{instance="one burst"}', values: 0x20 1 0x19}
      - {series: 'sglang:mla_placement_fallback{instance="sick"}', values: 1x40}
      - {series: 'sglang:mla_placement_fallback{instance="one burst"}', values: 0x40}
    alert_rule_test:
      - eval_time: 30m
        alertname: MLAHoldBoundOverrun
        exp_alerts:
          - exp_labels: {instance: sick, severity: warning}
            exp_annotations:
              summary: The load is too high for max_hold_s or a timeout, so the pool thrashes. Raise it, or add ranks or a host tier.
      - eval_time: 30m
        alertname: MLAPlacementFellBack
        exp_alerts:
          - exp_labels: {instance: sick, severity: warning}
            exp_annotations:
              summary: A bug stopped placement. Report the log, and switch it on or off.
