// Times one pattern of messages, checks their payloads, and prints microseconds.
//   mpi-job ping-pong BYTES SECONDS    one way between two ranks
//   mpi-job all-reduce BYTES SECONDS   one sum across all ranks
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int rank;
static int ranks;
static int words;
static uint64_t* sent;
static uint64_t* received;

static void require(int condition, const char* what) {
    if (condition) return;
    fprintf(stderr, "mpi-job: rank %d: %s\n", rank, what);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static uint64_t word_of(uint64_t serial, int index) { return serial * 0x9e3779b97f4a7c15 + (uint64_t)index; }

// Rank 1 sends back what it gets. Both ends of every message are checked, and all of each batch's last one, because
// reading every byte while the clock runs would hide the differences between transports.
static double ping_pong(uint64_t serial, int count) {
    for (int i = 0; i < words; ++i) sent[i] = word_of(serial, i);
    MPI_Barrier(MPI_COMM_WORLD);
    const double start = MPI_Wtime();
    for (int i = 0; i < count; ++i) {
        sent[0] = sent[words - 1] = word_of(serial + i, -1);
        if (rank == 0) MPI_Send(sent, words, MPI_UINT64_T, 1, 0, MPI_COMM_WORLD);
        MPI_Recv(received, words, MPI_UINT64_T, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        require(received[0] == sent[0] && received[words - 1] == sent[0], "a wrong byte");
        if (rank == 1) MPI_Send(received, words, MPI_UINT64_T, 0, 0, MPI_COMM_WORLD);
    }
    const double seconds = MPI_Wtime() - start;
    require(memcmp(sent, received, words * sizeof *sent) == 0, "a wrong byte");
    return seconds / 2;
}

static double all_reduce(uint64_t serial, int count) {
    const double start = MPI_Wtime();
    for (const uint64_t end = serial + count; serial < end; ++serial) {
        for (int i = 0; i < words; ++i) sent[i] = word_of(serial, i) * (rank + 1);
        MPI_Allreduce(sent, received, words, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
        for (int i = 0; i < words; ++i)
            require(received[i] == word_of(serial, i) * (ranks * (ranks + 1) / 2), "a wrong sum");
    }
    return MPI_Wtime() - start;
}

// Gives the mean over whole batches. Rank 0's clock decides when to stop.
static double mean_seconds(double (*batch)(uint64_t, int), int count, double seconds) {
    static uint64_t serial = 1;
    const uint64_t first = serial;
    const double end = MPI_Wtime() + seconds;
    double total = 0;
    for (int goes_on = 1; goes_on; serial += count) {
        total += batch(serial, count);
        goes_on = MPI_Wtime() < end;
        MPI_Bcast(&goes_on, 1, MPI_INT, 0, MPI_COMM_WORLD);
    }
    return total / (double)(serial - first);
}

int main(int argc, char** argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    require(argc == 4, "the first lines of mpi_job.c give the arguments");
    const int is_pair = strcmp(argv[1], "ping-pong") == 0;
    require(is_pair ? ranks == 2 : strcmp(argv[1], "all-reduce") == 0, "the pattern does not suit these ranks");
    words = atoi(argv[2]) / (int)sizeof *sent;
    require(words > 0 && posix_memalign((void**)&sent, 4096, words * sizeof *sent) == 0 &&
                posix_memalign((void**)&received, 4096, words * sizeof *sent) == 0,
            "there is no memory of that size");
    double (*const batch)(uint64_t, int) = is_pair ? ping_pong : all_reduce;
    const int count = is_pair && words < 1024 ? 1000 : 20;
    // Connections are made and memory is registered at first use.
    mean_seconds(batch, count, atof(argv[3]) / 4);
    const double mean = mean_seconds(batch, count, atof(argv[3]));
    if (rank == 0) printf("microseconds: %f\n", mean * 1e6);
    MPI_Finalize();
    return 0;
}
