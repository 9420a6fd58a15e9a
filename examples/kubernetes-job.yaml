# Two pods run ib_write_bw between them, with no privileges, host network or device plugin.
#
# This has not been run on a cluster. Its two commands are tested between network namespaces.
#
# Replace the image with one that has the packages pvroce and perftest. The pod network must route between pods without
# NAT, as the usual ones do. So the Service is headless: it gives the pods names, and no virtual address.
apiVersion: v1
kind: Service
metadata:
  name: rdma
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: perftest
---
apiVersion: batch/v1
kind: Job
metadata:
  name: perftest
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    spec:
      subdomain: rdma
      restartPolicy: Never
      securityContext:
        runAsUser: 65534
      containers:
        - name: perftest
          image: pvroce-perftest
          env:
            - name: PVROCE_RUNTIME_DIR
              value: /tmp/pvroce
          ports:
            - containerPort: 4791
              protocol: UDP
          command:
            - sh
            - -c
            - |
              [ "$JOB_COMPLETION_INDEX" = 0 ] && exec pvroce run --udp -- ib_write_bw -R
              # The server's pod may start later than this one.
              for attempt in $(seq 30); do
                  pvroce run --udp -- ib_write_bw -R perftest-0.rdma && exit
                  sleep 2
              done
              exit 1
