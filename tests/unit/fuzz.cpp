// Feeds mutations of an encoded program to the verifier. Built with sanitizers, it stops at any
// memory fault or undefined behaviour.   fuzz PROGRAM SEED ROUNDS
#include <fstream>
#include <iostream>
#include <random>
#include <sstream>

#include "verify.h"

int main(int, char** arguments) {
  std::ostringstream file;
  file << std::ifstream(arguments[1], std::ios::binary).rdbuf();
  const std::string original = file.str();
  std::mt19937 random(std::stoul(arguments[2]));
  const int rounds = std::stoi(arguments[3]);

  int rejected = 0;
  for (int round = 0; round < rounds; ++round) {
    // A vector of the exact size, so that a read past its end is seen.
    const size_t size = random() % 8 ? original.size() : random() % (original.size() + 64);
    std::vector<char> code(size);
    std::copy_n(original.begin(), std::min(size, original.size()), code.begin());
    for (int edits = 1 + random() % 3; edits && size >= 4; --edits) {
      const size_t reach = random() % 4 ? size : std::min(size, sizeof(mpk::Header));
      char* at = code.data() + random() % (reach / 4) * 4;
      mpk::u32 word;
      std::memcpy(&word, at, 4);
      const mpk::u32 noise = random();
      const mpk::u32 choices[] = {0, word + 1, word - 1, noise % 64, noise, 1u << 31, mpk::kNone};
      std::memcpy(at, &choices[random() % std::size(choices)], 4);
    }
    try {
      mpk::verify({code.data(), code.size()});
    } catch (const std::invalid_argument&) {
      ++rejected;
    }
  }
  std::cout << rejected << "\n";
}
