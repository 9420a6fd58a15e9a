#!/bin/sh
# Runs an MPI program over RDMA on machines that have no RDMA card, as an ordinary user:
#     sh mpi.sh HOST,HOST,... PROGRAM [ARGUMENT...]
# Each host needs pvroce on its PATH, Open MPI with UCX, and UDP port 4791 open to the others. Name a host twice to
# give it two ranks. To choose the network, set UDP to an option such as --udp=192.0.2.0/24.
#
# Under Slurm, `srun pvroce run --udp -- PROGRAM` takes the place of mpirun. That has not been run.
set -eu
hosts=$1
shift

# `pvroce run` goes around each rank, and not around mpirun, whose ssh would not pass the device on.
exec mpirun --host "$hosts" --bind-to none \
    --mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any --mca btl self \
    -x UCX_TLS=rc_verbs,ud_verbs,self -x UCX_NET_DEVICES=pvroce0:1 -x UCX_IB_GID_INDEX=0 \
    pvroce run "${UDP:---udp}" -- "$@"
