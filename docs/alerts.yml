# Prometheus alert rules for vllm-mpk. List this file under `rule_files`.
groups:
  - name: vllm-mpk
    rules:
      - alert: MpkDeclined
        expr: vllm:mpk_declined == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} declined the megakernel. `vllm-mpk status` says why."

      # The switch is off for a turn at a time during `vllm-mpk ab`, which is far shorter.
      - alert: MpkSwitchedOff
        expr: vllm:mpk_enabled == 0 unless vllm:mpk_declined == 1
        for: 1h
        labels:
          severity: info
        annotations:
          summary: "The megakernel of {{ $labels.instance }} has been switched off for an hour."

      - alert: MpkMostlyOnStock
        expr: |
          sum without (reason) (rate(vllm:mpk_fallbacks_total{reason!~"disabled|unsupported"}[10m]))
            > rate(vllm:mpk_tokens_total[10m])
        for: 30m
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.instance }} decodes mostly on stock. `vllm-mpk status` says why."

      # A scrape leaves these metrics out if an engine takes over 3 seconds to answer. After a
      # restart without the plugin, this fires until its last sample is half an hour old.
      - alert: MpkEngineSilent
        expr: |
          (last_over_time(vllm:mpk_enabled[30m]) unless vllm:mpk_enabled)
            and on (job, instance) up == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} is up, but an engine gives no status and may be stuck."
