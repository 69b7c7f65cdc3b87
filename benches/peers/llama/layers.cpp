// llama.cpp's side of layers.py. It takes the arguments and lines that layers.rs does.
// All layers are one graph, and their weights are repacked wherever llama.cpp would do so.

#include <algorithm>
#include <chrono>
#include <iostream>
#include <map>
#include <random>
#include <vector>

#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "ggml-cpu.h"

static ggml_context *new_context() { return ggml_init({16 << 20, nullptr, true}); }

static std::vector<float> normal(size_t len) {
    std::mt19937 generator;
    std::normal_distribution<float> distribution;
    std::vector<float> values(len);
    for (float &value : values) value = distribution(generator);
    return values;
}

// The first special buffer that can multiply such weights, or else the plain one.
static ggml_backend_buffer_type_t best_buffer(ggml_backend_dev_t cpu, ggml_context *context, ggml_tensor *weights) {
    auto extras = (ggml_backend_dev_get_extra_bufts_t)ggml_backend_reg_get_proc_address(
        ggml_backend_dev_backend_reg(cpu), "ggml_backend_dev_get_extra_bufts");
    ggml_tensor *product = ggml_mul_mat(context, weights, ggml_new_tensor_2d(context, GGML_TYPE_F32, weights->ne[0], 512));
    for (auto *type = extras(cpu); *type; type++) {
        weights->buffer = ggml_backend_buft_alloc_buffer(*type, 0);
        bool is_supported = ggml_backend_dev_supports_op(cpu, product);
        weights->buffer = nullptr;
        if (is_supported) return *type;
    }
    return ggml_backend_cpu_buffer_type();
}

static ggml_tensor *random_weights(ggml_backend_dev_t cpu, ggml_type type, int inputs, int outputs) {
    ggml_context *context = ggml_init({4 * ggml_tensor_overhead(), nullptr, true});
    ggml_tensor *weights = ggml_new_tensor_2d(context, type, inputs, outputs);
    auto buffer = ggml_backend_buft_alloc_buffer(best_buffer(cpu, context, weights), ggml_nbytes(weights));
    ggml_backend_tensor_alloc(buffer, weights, ggml_backend_buffer_get_base(buffer));
    std::vector<char> codes(ggml_nbytes(weights));
    ggml_quantize_chunk(type, normal(size_t(inputs) * outputs).data(), codes.data(), 0, outputs, inputs, nullptr);
    ggml_backend_tensor_set(weights, codes.data(), 0, codes.size());
    return weights;
}

static ggml_cgraph *graph_of(ggml_backend_t backend, const std::vector<ggml_tensor *> &layers, int rows) {
    ggml_context *input_context = new_context(), *context = new_context();
    ggml_cgraph *graph = ggml_new_graph(context);
    std::map<int64_t, ggml_tensor *> inputs;
    for (ggml_tensor *weights : layers) {
        ggml_tensor *&input = inputs[weights->ne[0]];
        if (!input) input = ggml_new_tensor_2d(input_context, GGML_TYPE_F32, weights->ne[0], rows);
        ggml_build_forward_expand(graph, ggml_mul_mat(context, weights, input));
    }
    ggml_backend_alloc_ctx_tensors(input_context, backend);
    for (auto [len, input] : inputs) ggml_backend_tensor_set(input, normal(len * rows).data(), 0, ggml_nbytes(input));
    // As in a real model, the outputs reuse one piece of memory.
    size_t largest = 0;
    for (int node = 0; node < ggml_graph_n_nodes(graph); node++) {
        largest = std::max(largest, ggml_nbytes(ggml_graph_node(graph, node)));
    }
    auto outputs = ggml_backend_alloc_buffer(backend, largest);
    for (int node = 0; node < ggml_graph_n_nodes(graph); node++) {
        ggml_backend_tensor_alloc(outputs, ggml_graph_node(graph, node), ggml_backend_buffer_get_base(outputs));
    }
    return graph;
}

int main(int count, char **arguments) {
    ggml_log_set([](ggml_log_level, const char *, void *) {}, nullptr);
    ggml_backend_t backend = ggml_backend_cpu_init();
    ggml_backend_cpu_set_n_threads(backend, std::stoi(arguments[2]));
    ggml_type type = std::stoi(arguments[1]) == 4 ? GGML_TYPE_Q4_0 : GGML_TYPE_Q8_0;
    std::vector<ggml_tensor *> layers;
    for (int index = 3; index + 1 < count; index += 2) {
        int inputs = std::stoi(arguments[index]), outputs = std::stoi(arguments[index + 1]);
        layers.push_back(random_weights(ggml_backend_get_device(backend), type, inputs, outputs));
    }
    std::map<int, ggml_cgraph *> graphs;
    for (int rows; std::cin >> rows;) {
        if (!graphs[rows]) graphs[rows] = graph_of(backend, layers, rows);
        auto start = std::chrono::steady_clock::now();
        if (ggml_backend_graph_compute(backend, graphs[rows]) != GGML_STATUS_SUCCESS) return 1;
        std::cout << std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() << std::endl;
    }
}
