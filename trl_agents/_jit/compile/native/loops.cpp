// Control flow over fixed memory. A routine is an array of words: a function, then its arguments.
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <exception>
#include <string>
#include <vector>

// From Python's stable interface. Declared here, since its headers are often not installed.
extern "C" {
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
int PyErr_CheckSignals();
void* PyObject_CallNoArgs(void*);
void Py_DecRef(void*);
void PyErr_SetString(void*, const char*);
extern void* PyExc_RuntimeError;
}

namespace {

using Word = int64_t;
using Clock = std::chrono::steady_clock;

constexpr auto kBetweenSignalChecks = std::chrono::milliseconds(200);

struct Raised {};  // Python has, and holds its exception

thread_local void* python_thread;
thread_local Clock::time_point next_signal_check;

template <class T = char>
T* at(Word address) {
  return reinterpret_cast<T*>(address);
}

// A scan's rows are short, and memcpy is slow to start.
void copy_row(char* target, const char* source, Word bytes) {
  if (bytes % 64 || bytes > 4096) return (void)std::memcpy(target, source, bytes);
  for (Word k = 0; k < bytes; k += 64) {
    std::memcpy(target + k, source + k, 64);
    asm volatile("" ::: "memory");  // or the loop would become that very call
  }
}

void call(Word routine) {
  const Word* words = at<Word>(routine);
  reinterpret_cast<void (*)(const Word*)>(words[0])(words + 1);
}

Clock::time_point call_and_answer_signals(Word routine) {
  call(routine);
  const auto now = Clock::now();
  if (now >= next_signal_check) {
    next_signal_check = now + kBetweenSignalChecks;
    PyEval_RestoreThread(python_thread);
    const bool raised = PyErr_CheckSignals() != 0;
    python_thread = PyEval_SaveThread();
    if (raised) throw Raised();
  }
  return now;
}

}  // namespace

extern "C" {

// number, routines...
void sequence(const Word* words) {
  std::for_each(words + 1, words + 1 + words[0], call);
}

// flag, routine, Python function: the routine if the flag is set, or else the function
void either(const Word* words) {
  if (*at<volatile bool>(words[0])) return call(words[1]);
  PyEval_RestoreThread(python_thread);
  void* const result = PyObject_CallNoArgs(at(words[2]));
  Py_DecRef(result);
  python_thread = PyEval_SaveThread();
  if (!result) throw Raised();
}

// target, source, bytes
void copy(const Word* words) {
  std::memcpy(at(words[0]), at(words[1]), words[2]);
}

// body, length, number of sources, number of sinks, then (row, table, bytes of a row) for each
void scan(const Word* words) {
  const Word *sources = words + 4, *sinks = sources + 3 * words[2], *end = sinks + 3 * words[3];
  for (Word index = 0; index < words[1]; ++index) {
    for (auto x = sources; x < sinks; x += 3) copy_row(at(x[0]), at(x[1]) + index * x[2], x[2]);
    call_and_answer_signals(words[0]);
    for (auto x = sinks; x < end; x += 3) copy_row(at(x[1]) + index * x[2], at(x[0]), x[2]);
  }
}

// body, counts, members, number carried, then (tensor, bytes of a member's part) for each
void counted(const Word* words) {
  const Word *counts = at<Word>(words[1]), members = words[2];
  const Word *carry = words + 4, *end = carry + 2 * words[3];
  const auto range = std::minmax_element(counts, counts + members);
  for (Word done = 0; done < *range.second; ++done) {
    std::vector<std::pair<char*, std::string>> kept;  // of the members that are done
    for (Word member = 0; done >= *range.first && member < members; ++member) {
      for (auto x = carry; counts[member] <= done && x < end; x += 2) {
        char* part = at(x[0]) + member * x[1];
        kept.emplace_back(part, std::string(part, x[1]));
      }
    }
    call_and_answer_signals(words[0]);
    for (const auto& x : kept) std::memcpy(x.first, x.second.data(), x.second.size());
  }
}

// The way in from Python. Repeats a routine until it has run `times` times or `seconds` are over.
Word run(Word routine, Word times, double seconds) {
  const auto start = Clock::now();
  const std::chrono::duration<double> allowed(seconds);
  next_signal_check = start + kBetweenSignalChecks;
  void* const outer = python_thread;  // an operator or a signal handler may itself run a routine
  python_thread = PyEval_SaveThread();
  Word done = 0;
  std::string failure;
  try {
    while (done++ < times && call_and_answer_signals(routine) - start < allowed) {
    }
  } catch (const Raised&) {
  } catch (const std::exception& error) {
    failure = error.what();
    failure = failure.substr(0, failure.find("\nException raised from"));
    if (failure.empty()) failure = "An operator failed";
  }
  PyEval_RestoreThread(python_thread);
  python_thread = outer;
  if (!failure.empty()) PyErr_SetString(PyExc_RuntimeError, failure.c_str());
  return std::min(done, times);
}

}  // extern "C"
