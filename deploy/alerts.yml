groups:
  - name: sglang-mla-eviction
    rules:
      - alert: MLAEvictionFellBack
        expr: max by (instance) (sglang:mla_eviction_fallback) == 1
        labels:
          severity: warning
        annotations:
          summary: A bug stopped the policy, and LRU evicts. Report the log, and restart.

      - alert: MLAAdmissionFellBack
        expr: max by (instance) (sglang:mla_admission_fallback) == 1
        labels:
          severity: warning
        annotations:
          summary: A bug stopped admission. Report the log, and switch it on or off.

      - alert: MLAPlacementFellBack
        expr: max by (instance) (sglang:mla_placement_fallback) == 1
        labels:
          severity: warning
        annotations:
          summary: A bug stopped placement. Report the log, and switch it on or off.

      # Pages in a transfer mismatch for a moment.
      - alert: MLAPagesMismatch
        expr: max by (instance) (sglang:mla_latent_mismatch_bytes) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: KV pages have leaked or have two owners. Run the audit.

      # By two points, which is more than the LRU guard should allow. Few evictions prove nothing.
      - alert: MLAEvictionBehindLRU
        expr: |
          (
            sum by (instance) (rate(sglang:mla_saved_flops_total{cache="lru_with_host"}[1h]))
            - sum by (instance) (rate(sglang:mla_saved_flops_total{cache="actual_with_host"}[1h]))
          ) / sum by (instance) (rate(sglang:mla_prompt_flops_total[1h])) > 0.02
          and sum by (instance) (increase(sglang:mla_eviction_age_seconds_count[1h])) > 1000
          and min by (instance) (min_over_time(sglang:mla_eviction_active[1h])) == 1
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: LRU would save more. Set mla_eviction_learned to 0, and compare.

      # While requests are held, most prefill is for contexts that were let in again.
      - alert: MLAPoolThrashing
        expr: |
          (
            sum by (instance) (rate(sglang:mla_saved_flops_total{cache="never_evict"}[10m]))
            - sum by (instance) (rate(sglang:mla_saved_flops_total{cache="actual_with_host"}[10m]))
          ) / (
            sum by (instance) (rate(sglang:mla_prompt_flops_total[10m]))
            - sum by (instance) (rate(sglang:mla_saved_flops_total{cache="actual_with_host"}[10m]))
          ) > 0.5
          and max by (instance) (avg_over_time(sglang:num_queue_reqs[10m])) > 1
          and min by (instance) (sglang:mla_eviction_active) == 1
          unless max by (instance) (max_over_time(sglang:mla_admission_held_requests[10m])) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Most prefill is redone, and requests queue. Switch admission on where it is supported, or add memory.

      # For servers whose max_hold_s is 0. Set the 300 s below your clients' timeout.
      - alert: MLALongHolds
        expr: |
          max by (instance) (avg_over_time(sglang:mla_admission_oldest_wait_seconds[5m])) > 300
          and max by (instance) (sglang:mla_admission_max_hold_seconds) == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: New contexts wait over five minutes. Set max_hold_s, or add ranks or a host tier.

      # The warning before an overrun, which comes when the queue's prefill takes the whole bound.
      - alert: MLAPrefillBacklog
        expr: |
          max by (instance) (avg_over_time(sglang:mla_admission_queued_prefill_seconds[10m]))
          / (max by (instance) (sglang:mla_admission_max_hold_seconds) > 0) > 0.5
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Prefilling the queue would take over half of the bound on a wait. Add replicas or a host tier.

      - alert: MLAHoldBoundOverrun
        expr: max by (instance) (avg_over_time(sglang:mla_admission_overrun[10m])) > 0.25
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The load is too high for max_hold_s or a timeout, so the pool thrashes. Raise it, or add ranks or a host tier.
