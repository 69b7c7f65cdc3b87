// Runs the CUDA C++ of one tensor-core kernel on the CPU, with a thread for each unit, and compares
// its outputs with plain sums. The compiler is given the kernel's SOURCE, NAME and UNITS, and whether
// it HAS_PARTS, as that of rotated weights does.

#include <algorithm>
#include <barrier>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <math.h>
#include <thread>
#include <vector>

struct Index { unsigned x, y, z; };
thread_local Index threadIdx, blockIdx;
Index gridDim{1, 1, 1};
std::barrier<> cube(UNITS);
std::deque<std::barrier<>> planes;

#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(units)
#define __syncthreads() cube.arrive_and_wait()
#define uint64_t kernel_uint64_t
#define int64_t kernel_int64_t
using std::max, std::min;

// mma.m16n8k32 on signed bytes, with the layout of fragments that NVIDIA's PTX manual gives.
template <class Sums, class Left, class Right, class Before>
void mma(Sums &sums, const Left &left, const Right &right, const Before &before) {
    static struct { int left[4], right[2]; } operands[2][UNITS];
    thread_local int turn = 0;
    auto *plane = operands[turn ^= 1] + threadIdx.x / 32 * 32;
    unsigned lane = threadIdx.x % 32;
    plane[lane] = {{int(left.i_0), int(left.i_1), int(left.i_2), int(left.i_3)}, {int(right.i_0), int(right.i_1)}};
    planes[threadIdx.x / 32].arrive_and_wait();
    auto sum = [&](unsigned row, unsigned column) {
        int total = 0;
        for (unsigned k = 0; k < 32; k++) {
            int a = plane[row % 8 * 4 + k % 16 / 4].left[k / 16 * 2 + row / 8];
            int b = plane[column * 4 + k % 16 / 4].right[k / 16];
            total += (signed char)(a >> k % 4 * 8) * (signed char)(b >> k % 4 * 8);
        }
        return total;
    };
    unsigned row = lane / 4, column = lane % 4 * 2;
    sums.i_0 = before.i_0 + sum(row, column);
    sums.i_1 = before.i_1 + sum(row, column + 1);
    sums.i_2 = before.i_2 + sum(row + 8, column);
    sums.i_3 = before.i_3 + sum(row + 8, column + 1);
}

#include SOURCE

template <class T> std::vector<T> random(size_t len, int least, int most) {
    std::vector<T> values(len);
    for (auto &value : values) value = least + rand() % (most - least + 1);
    return values;
}

template <class Chunk, class Scales, class Outputs>
bool is_right(void (*kernel)(const Chunk *, const float *, const Chunk *, const Scales *, const Scales *,
                             const float *, const float *, Outputs *, info_st),
              unsigned rows, unsigned chunks, unsigned channels) {
    unsigned len = 16 * chunks, lanes = sizeof(Scales) / sizeof(float);
    channels = channels / lanes * lanes;
    auto input = random<signed char>(rows * len, -128, 127), weights = random<signed char>(channels * len, -128, 127);
    // Scales this small keep every output exact.
    auto row_scales = random<float>(rows, 1, 4), scales = random<float>(channels, 1, 4), bias = random<float>(channels, -99, 99);
    auto offsets = random<float>(rows, -9, 9), parts = random<float>(channels, -9, 9);
    std::vector<float> output(rows * channels, NAN);
    info_st info{{chunks}, {rows * chunks, rows, channels * chunks, channels / lanes, channels / lanes, rows, channels,
                            rows * channels / lanes}};

    // A grid may have spare cubes. This many is enough for strips, and more than enough for blocks.
    gridDim.x = (rows + 7) / 8 * ((channels + 15) / 16) + 1;
    std::vector<std::thread> units;
    for (unsigned unit = 0; unit < UNITS; unit++)
        units.emplace_back([&, unit] {
            for (threadIdx.x = unit; blockIdx.x < gridDim.x; blockIdx.x++) {
                kernel((Chunk *)input.data(), row_scales.data(), (Chunk *)weights.data(), (Scales *)scales.data(),
                       (Scales *)bias.data(), offsets.data(), parts.data(), (Outputs *)output.data(), info);
                cube.arrive_and_wait();
            }
        });
    for (auto &unit : units) unit.join();

    for (unsigned place = 0; place < output.size(); place++) {
        unsigned row = place / channels, channel = place % channels;
        long sum = 0;
        for (unsigned k = 0; k < len; k++) sum += input[row * len + k] * weights[channel * len + k];
        float added = bias[channel] + HAS_PARTS * offsets[row] * parts[channel];
        if (output[place] != sum * row_scales[row] * scales[channel] + added) {
            printf("%u x %u x %u is wrong in row %u, channel %u\n", rows, len, channels, row, channel);
            return false;
        }
    }
    return true;
}

int main() {
    for (unsigned plane = 0; plane < UNITS / 32; plane++) planes.emplace_back(32);
    // Several stages with a part of one, several blocks across, and more blocks down than a band has.
    return !(is_right(NAME, 3, 19, 21) && is_right(NAME, 17, 1, 269) && is_right(NAME, 1100, 1, 5));
}
