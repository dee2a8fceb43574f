# Alerts on `gputop serve`. Add this file to rule_files; docs/reference/prometheus.md has the rest.
# gputop's rules have already waited for their evidence, so `for` only bridges a scrape or two.
groups:
  - name: gputop
    rules:
      - alert: GputopDown
        expr: up == 0 and on (job, instance) last_over_time(gputop_host_info{simulated=""}[1d])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "gputop on {{ $labels.instance }} cannot be scraped"

      - alert: GpuUnreadable
        expr: gputop_gpu_status{status!="ok", simulated=""} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.Hostname }} is {{ $labels.status }}"
          description: "Move its job to another node. `sudo dmesg | grep -i xid` there has the cause."

      # These two keep the advice's own severity.
      - alert: GpuHardwareTrouble
        expr: |
          gputop_advice{rule=~"gpu-fault|thermal-throttle|power-throttle|link-degraded", severity=~"critical|warning", simulated=""}
          unless on (instance, gpu) gputop_gpu_status{status!="ok"} == 1
        for: 2m
        annotations:
          summary: "{{ $labels.rule }} on GPU {{ $labels.gpu }} of {{ $labels.Hostname }}"
          description: "`gputop advise` on that host has the evidence, and what to do."

      - alert: GpuJobInTrouble
        expr: |
          count without (gpu, UUID) (
            gputop_advice{rule=~"hang|straggler|memory-leak|memory-pressure", severity=~"critical|warning", simulated=""}
          )
        for: 1m
        annotations:
          summary: "{{ $labels.rule }} on {{ $value }} GPU(s) of {{ $labels.Hostname }}, in job {{ $labels.job_id }}"
          description: "`gputop advise` on that host has the evidence, and what to do."

      - alert: GpuJobWastesMoney
        expr: |
          count without (gpu, UUID, severity) (gputop_advice{rule=~"idle-holder|input-starved|pause-overhead", simulated=""})
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.rule }} on {{ $value }} GPU(s) of {{ $labels.Hostname }}, in job {{ $labels.job_id }}"
          description: "`gputop advise` on that host says what it costs, and what to change."
