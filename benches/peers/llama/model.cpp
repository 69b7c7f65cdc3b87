// llama.cpp's side of models.py, which prints what the llm example's report has.
//
//   model info
//   model quantize FLOAT_FILE FILE TYPE
//   model perplexity FILE THREADS < token ids
//   model speed FILE THREADS TOKENS FLASH_ATTENTION < the prompt's ids

#include <algorithm>
#include <chrono>
#include <cmath>
#include <iostream>
#include <iterator>
#include <map>
#include <string>
#include <vector>

#include "llama.h"

constexpr int WINDOW = 512;

static double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

static void decode(llama_context *context, llama_batch batch) {
    if (llama_decode(context, batch) != 0) throw std::runtime_error("llama_decode failed");
}

static double perplexity(llama_context *context, int vocabulary, const std::vector<llama_token> &ids) {
    llama_batch batch = llama_batch_init(WINDOW, 0, 1);
    double loss = 0, count = 0;
    for (size_t first = 0; first + 1 < ids.size(); first += WINDOW) {
        batch.n_tokens = std::min<size_t>(WINDOW, ids.size() - first) - 1;
        for (int i = 0; i < batch.n_tokens; i++) {
            batch.token[i] = ids[first + i], batch.pos[i] = i, batch.logits[i] = true;
            batch.n_seq_id[i] = 1, batch.seq_id[i][0] = 0;
        }
        llama_memory_clear(llama_get_memory(context), true);
        decode(context, batch);
        for (int i = 0; i < batch.n_tokens; i++, count++) {
            const float *logits = llama_get_logits_ith(context, i);
            float top = *std::max_element(logits, logits + vocabulary);
            double sum = 0;
            for (int token = 0; token < vocabulary; token++) sum += std::exp(logits[token] - top);
            loss += std::log(sum) + top - logits[ids[first + i + 1]];
        }
    }
    return std::exp(loss / count);
}

static void print_speeds(llama_context *context, int vocabulary, std::vector<llama_token> prompt, int tokens) {
    auto next = [&](llama_token *ids, int len) {
        decode(context, llama_batch_get_one(ids, len));
        const float *logits = llama_get_logits_ith(context, -1);
        return llama_token(std::max_element(logits, logits + vocabulary) - logits);
    };
    // A warm-up, as in its own programs.
    next(prompt.data(), 2);
    llama_memory_clear(llama_get_memory(context), true);
    double start = now();
    llama_token token = next(prompt.data(), prompt.size());
    double middle = now();
    for (int step = 0; step < tokens; step++) token = next(&token, 1);
    std::cout << "\"prompt_tokens_per_s\": " << prompt.size() / (middle - start) << ", \"tokens_per_s\": " << tokens / (now() - middle);
}

int main(int, char **arguments) {
    std::string command = arguments[1];
    llama_backend_init();
    if (command == "info") {
        std::cout << llama_print_system_info() << std::endl;
        return 0;
    }
    if (command == "quantize") {
        std::map<std::string, llama_ftype> types = {
            {"Q8_0", LLAMA_FTYPE_MOSTLY_Q8_0}, {"Q4_K_M", LLAMA_FTYPE_MOSTLY_Q4_K_M}, {"Q4_0", LLAMA_FTYPE_MOSTLY_Q4_0}};
        auto settings = llama_model_quantize_default_params();
        settings.ftype = types.at(arguments[4]);
        return llama_model_quantize(arguments[2], arguments[3], &settings);
    }
    auto loading = llama_model_default_params();
    loading.use_mmap = false;
    llama_model *model = llama_model_load_from_file(arguments[2], loading);
    if (!model) return 1;
    auto settings = llama_context_default_params();
    std::vector<llama_token> ids(std::istream_iterator<llama_token>(std::cin), {});
    settings.n_ctx = settings.n_batch = command == "speed" ? ids.size() + std::stoi(arguments[4]) : WINDOW;
    settings.n_threads = settings.n_threads_batch = std::stoi(arguments[3]);
    bool is_flash = command == "speed" && std::stoi(arguments[5]);
    settings.flash_attn_type = is_flash ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    llama_context *context = llama_init_from_model(model, settings);
    int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));

    std::cout << "{\"weight_bytes\": " << llama_model_size(model) << ", ";
    if (command == "speed") {
        print_speeds(context, vocabulary, ids, std::stoi(arguments[4]));
    } else {
        std::cout << "\"perplexity\": " << perplexity(context, vocabulary, ids);
    }
    std::cout << "}" << std::endl;
}
