// MP-SPDZ's messages: a 32-bit length, then that many bytes. Nothing here touches a socket, so it can be fuzzed.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "words go on the wire as they lie in memory");

namespace fedpriv {

constexpr int parties = 3;

struct Failure : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// Each frame's size is known before it comes, so no peer ever decides how much memory is used.
template <class Source, class Word>
void read_frame(Source& source, std::vector<Word>& words) {
    const size_t expected = words.size() * sizeof(Word);
    uint32_t length;
    source.read(&length, sizeof length);
    if (length != expected)
        throw Failure(source.name() + " sent a message of " + std::to_string(length) + " bytes, not " +
                      std::to_string(expected) + ": it runs another program or protocol");
    source.read(words.data(), expected);
}

// A party's first frame names the ring of its shares, and that of its clear values.
template <class Source>
void read_domain(Source& source, int share_bits) {
    std::vector<int32_t> domain(3);
    read_frame(source, domain);
    if (domain != std::vector<int32_t>{'R', share_bits, 64})
        throw Failure(source.name() + " does not compute on 64-bit values with " + std::to_string(share_bits) +
                      "-bit shares: it runs another protocol");
}

// The same frame must come from every party. `scratch` saves an allocation for each frame.
template <class Sources, class Word>
void read_agreed(Sources& sources, std::vector<Word>& words, std::vector<Word>& scratch) {
    read_frame(sources[0], words);
    scratch.resize(words.size());
    for (int party = 1; party < parties; party++) {
        read_frame(sources[party], scratch);
        if (scratch != words)
            throw Failure(sources[0].name() + " and " + sources[party].name() +
                          " gave different answers: a share was changed, or their settings differ");
    }
}

// A frame to send. Its length lies just before its words, so that one write takes both.
template <class Word>
class Frame {
public:
    explicit Frame(size_t count) : store(count + 1) {
        const uint32_t length = count * sizeof(Word);
        std::memcpy(reinterpret_cast<char*>(words()) - sizeof length, &length, sizeof length);
    }
    Word* words() { return store.data() + 1; }
    const char* bytes() const { return reinterpret_cast<const char*>(store.data() + 1) - sizeof(uint32_t); }
    size_t size() const { return (store.size() - 1) * sizeof(Word) + sizeof(uint32_t); }

private:
    std::vector<Word> store;
};

}  // namespace fedpriv
