// MPI's one-sided calls, with every element checked. Each rank puts to its right, gets from its left, and adds to rank
// 0.
#include <mpi.h>
#include <stdio.h>

enum { count = 1 << 15, rounds = 5 };
static long own[count];
static long got[count];

static long element(int rank, int round, int index) { return (long)rank << 40 | (long)round << 32 | index; }

int main(int argc, char** argv) {
    int rank = 0;
    int ranks = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    const int left = (rank + ranks - 1) % ranks;
    long* shown = NULL;
    MPI_Win window;
    MPI_Win_allocate((count + 1) * sizeof(long), sizeof(long), MPI_INFO_NULL, MPI_COMM_WORLD, &shown, &window);
    shown[count] = 0;
    long wrong = 0;
    const long share = rank + 1;
    for (int round = 0; round < rounds; ++round) {
        for (int i = 0; i < count; ++i) own[i] = element(rank, round, i);
        MPI_Win_fence(0, window);
        MPI_Put(own, count, MPI_LONG, (rank + 1) % ranks, 0, count, MPI_LONG, window);
        MPI_Accumulate(&share, 1, MPI_LONG, 0, count, 1, MPI_LONG, MPI_SUM, window);
        MPI_Win_fence(0, window);
        MPI_Get(got, count, MPI_LONG, left, 0, count, MPI_LONG, window);
        MPI_Win_fence(0, window);
        for (int i = 0; i < count; ++i)
            wrong += shown[i] != element(left, round, i) || got[i] != element((left + ranks - 1) % ranks, round, i);
    }
    wrong += rank == 0 && shown[count] != (long)rounds * ranks * (ranks + 1) / 2;
    printf("rank %d of %d: %ld wrong\n", rank, ranks, wrong);
    MPI_Win_free(&window);
    MPI_Finalize();
    return wrong != 0;
}
