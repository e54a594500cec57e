// Feeds arbitrary bytes to everything that reads from a party. `make fuzz` runs it under AddressSanitizer.
#include "masks.hpp"

using namespace fedpriv;

namespace {

// Stands for all three parties, which take turns on one stream.
struct Bytes {
    const uint8_t* data;
    size_t left;

    Bytes& operator[](int) { return *this; }
    std::string name() const { return "the fuzzer"; }
    void read(void* into, size_t size) {
        if (size > left) throw Failure("closed");
        std::memcpy(into, data, size);
        data += size, left -= size;
    }
};

template <class Word>
void read_masks(Bytes& bytes, Input input, size_t count) {
    Masks<Word> masks(input, count);
    masks.read(bytes);
    Frame<Word> frame(count);
    for (size_t i = 0; i < count; i++) frame.words()[i] = masks[i];
    // What was written must read back.
    std::vector<Word> words(count);
    Bytes echo{reinterpret_cast<const uint8_t*>(frame.bytes()), frame.size()};
    read_frame(echo, words);
    if (echo.left || words.back() != masks[count - 1]) __builtin_trap();
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    Bytes bytes{data, size};
    try {
        for (uint8_t step[2];;) {
            bytes.read(step, sizeof step);
            const size_t count = step[1] % 8 + 1;
            const Input input = std::array{Input::mask, Input::pair, Input::triple}[step[0] / 4 % 3];
            std::vector<uint64_t> words(count), scratch;
            switch (step[0] % 4) {
                case 0: read_domain(bytes, step[1]); break;
                case 1: read_agreed(bytes, words, scratch); break;
                case 2: read_masks<uint64_t>(bytes, input, count); break;
                case 3: read_masks<unsigned __int128>(bytes, input, count); break;
            }
        }
    } catch (const Failure&) {
        return 0;
    }
}
