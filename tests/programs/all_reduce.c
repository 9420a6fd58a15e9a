// Sums a large array across the ranks, and checks every element.
#include <mpi.h>
#include <stdio.h>

enum { count = 1 << 18 };
static long own[count];
static long sum[count];

int main(int argc, char** argv) {
    int rank = 0;
    int ranks = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (long i = 0; i < count; ++i) own[i] = i * (rank + 1);
    MPI_Allreduce(own, sum, count, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    long wrong = 0;
    for (long i = 0; i < count; ++i) wrong += sum[i] != i * ranks * (ranks + 1) / 2;
    printf("rank %d of %d: %ld wrong\n", rank, ranks, wrong);
    MPI_Finalize();
    return wrong != 0;
}
