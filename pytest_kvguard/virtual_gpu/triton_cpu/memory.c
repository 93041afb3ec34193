/* Runs a grid of programs, and checks each of their accesses. runtime.py is the other side. */

#include <setjmp.h>
#include <string.h>

struct extent { u64 start, end; };
struct fault { i64 site; u64 pointer; struct extent extent; i32 id[3]; };
typedef void program_function(const union argument *arguments, const i32 *id, const i32 *grid);
/* Leaves the extent empty if no live tensor holds the address. */
typedef void find_function(u64 address, struct extent *extent);

/* The first two extents are empty. The arguments' follow, and then those that addresses have led to. */
enum { UNKNOWN = 1, FIRST_ARGUMENT = 2, MOST_EXTENTS = 4096 };
static struct extent extents[MOST_EXTENTS];
static u64 first_found, extent_count;
static find_function *find;
static i32 is_biased; /* an address that the kernel loads may lie before the tensor that it is for */
static struct fault *fault;
static jmp_buf stopping;

/* Gives 1 if the kernel stopped, and then `report` says where. */
i32 kvguard_launch(program_function *program, const union argument *arguments, const i32 *grid,
                   const struct extent *argument_extents, u64 count, find_function *finder,
                   i32 has_biased_addresses, i32 is_backwards, struct fault *report) {
  memcpy(extents + FIRST_ARGUMENT, argument_extents, count * sizeof(struct extent));
  first_found = extent_count = FIRST_ARGUMENT + count;
  find = finder;
  is_biased = has_biased_addresses;
  fault = report;
  if (setjmp(stopping)) return 1;
  i32 *id = report->id;
  i64 programs = (i64)grid[0] * grid[1] * grid[2];
  for (i64 turn = 0; turn < programs; turn++) {
    i64 number = is_backwards ? programs - 1 - turn : turn;
    id[0] = number % grid[0];
    id[1] = number / grid[0] % grid[1];
    id[2] = number / grid[0] / grid[1];
    program(arguments, id, grid);
  }
  return 0;
}

static struct extent extent_of(u64 pointer) {
  u64 number = pointer >> ADDRESS_BITS;
  return extents[number < extent_count ? number : UNKNOWN];
}

void kvguard_stop(i32 site, u64 pointer) {
  fault->site = site;
  fault->pointer = pointer;
  fault->extent = extent_of(pointer);
  longjmp(stopping, 1);
}

static int holds(struct extent extent, u64 address, u64 size) {
  return address >= extent.start && address + size <= extent.end;
}

u64 kvguard_pointer_to(u64 address) {
  if (address != ADDRESS_OF(address)) return (u64)MOST_EXTENTS << ADDRESS_BITS | ADDRESS_OF(address);
  if (is_biased) return (u64)UNKNOWN << ADDRESS_BITS | address;
  for (u64 number = first_found; number < extent_count; number++)
    if (holds(extents[number], address, 1)) return number << ADDRESS_BITS | address;
  struct extent found = {0, 0};
  if (address && extent_count < MOST_EXTENTS) find(address, &found);
  if (!found.end) return (u64)UNKNOWN << ADDRESS_BITS | address;
  extents[extent_count] = found;
  return extent_count++ << ADDRESS_BITS | address;
}

void *kvguard_checked(i32 site, u64 pointer, u64 size) {
  u64 address = ADDRESS_OF(pointer);
  struct extent extent = extent_of(pointer);
  /* It was made from an address in no tensor, but an offset may have brought it into one. */
  if (pointer >> ADDRESS_BITS == UNKNOWN) find(address, &extent);
  if (!holds(extent, address, size)) kvguard_stop(site, pointer);
  return (void *)address;
}

static void check_lanes(i32 site, const u64 *lanes, i64 count, u64 size) {
  /* Most often all the lanes are in one tensor, and then the outermost two speak for the rest. */
  u64 below_lowest = -1, highest = 0;
  for (i64 lane = 0; lane < count; lane++) {
    below_lowest = lanes[lane] - 1 < below_lowest ? lanes[lane] - 1 : below_lowest;
    highest = lanes[lane] > highest ? lanes[lane] : highest;
  }
  u64 lowest = below_lowest + 1;
  struct extent extent = extent_of(highest);
  int is_one_tensor = lowest >> ADDRESS_BITS == highest >> ADDRESS_BITS;
  if (is_one_tensor && holds(extent, ADDRESS_OF(lowest), size) && holds(extent, ADDRESS_OF(highest), size))
    return;
  for (i64 lane = 0; highest && lane < count; lane++)
    if (lanes[lane]) kvguard_checked(site, lanes[lane], size);
}

enum { RUN = 16 };

/* Whether the next RUN lanes lie side by side. */
static inline int is_run(const u64 *lanes, u64 size) {
  if (!lanes[0] || lanes[RUN - 1] != lanes[0] + (RUN - 1) * size) return 0;
  u64 differences = 0;
  _Pragma("GCC unroll 1") for (u64 lane = 0; lane < RUN; lane++)
    differences |= lanes[lane] ^ (lanes[0] + lane * size);
  return !differences;
}

static inline __attribute__((always_inline)) void move(int is_load, u8 *tile, u64 pointer, u64 size) {
  u8 *memory = (u8 *)ADDRESS_OF(pointer);
  memcpy(is_load ? tile : memory, is_load ? memory : tile, size);
}

static inline __attribute__((always_inline))
void transfer(int is_load, i32 site, u8 *tile, const u64 *lanes, i64 count, u64 size) {
  check_lanes(site, lanes, count, size);
  i64 lane = 0;
  for (; lane + RUN <= count; lane += RUN) {
    if (is_run(lanes + lane, size)) {
      move(is_load, tile + lane * size, lanes[lane], RUN * size);
      continue;
    }
    _Pragma("GCC unroll 4") for (i64 each = lane; each < lane + RUN; each++)
      if (lanes[each]) move(is_load, tile + each * size, lanes[each], size);
  }
  for (; lane < count; lane++)
    if (lanes[lane]) move(is_load, tile + lane * size, lanes[lane], size);
}

#define DEFINE_ACCESS(bits)                                                              \
  void kvguard_load_##bits(i32 site, void *tile, const u64 *lanes, i64 count) {          \
    transfer(1, site, tile, lanes, count, bits / 8);                                     \
  }                                                                                      \
  void kvguard_store_##bits(i32 site, const void *tile, const u64 *lanes, i64 count) {   \
    transfer(0, site, (u8 *)tile, lanes, count, bits / 8);                               \
  }
DEFINE_ACCESS(8) DEFINE_ACCESS(16) DEFINE_ACCESS(32) DEFINE_ACCESS(64)
