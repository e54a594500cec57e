// The ways in which a value gets in, and the checks on masks that the parties supply.
#pragma once

#include "frames.hpp"

namespace fedpriv {

enum class Input {
    additive,    // The client sends party i the share x_i.
    replicated,  // The client sends party i the shares x_i and x_(i-1).
    mask,        // Party i sends r_i, and the client sends x + r to all.
    pair,        // Party i sends r_i and r_(i-1), so that each part of the mask comes from two parties.
    triple,      // Party i sends its shares of r, b and r * b. This check is strong with 128-bit words only.
};

template <class Word>
class Masks {
public:
    Masks(Input input, size_t count) : input(input), width(input == Input::triple ? 3 : input == Input::pair ? 2 : 1) {
        for (auto& part : parts) part.resize(count * width);
    }

    template <class Sources>
    void read(Sources& sources) {
        for (int party = 0; party < parties; party++) read_frame(sources[party], parts[party]);
        bool sound = true;
        for (size_t at = 0; at < parts[0].size(); at += width) {
            if (input == Input::triple) sound &= sum(at) * sum(at + 1) == sum(at + 2);
            if (input == Input::pair)
                for (int party = 0; party < parties; party++)
                    sound &= parts[party][at] == parts[(party + 1) % parties][at + 1];
        }
        if (!sound) throw Failure("the servers' masks do not fit together: a share was changed");
    }

    Word operator[](size_t index) const { return sum(index * width); }

private:
    Word sum(size_t at) const { return parts[0][at] + parts[1][at] + parts[2][at]; }

    Input input;
    size_t width;
    std::array<std::vector<Word>, parties> parts;
};

}  // namespace fedpriv
