#include "apps/pvroce/screen.hpp"

#define NCURSES_NOMACROS
#include <curses.h>
#include <unistd.h>

#include <clocale>

namespace pvroce::apps {
namespace {

void draw(const std::vector<std::string>& lines) {
    erase();
    const auto rows = static_cast<std::size_t>(LINES);
    const std::size_t shown = lines.size() > rows ? rows - 1 : lines.size();
    for (std::size_t row = 0; row < shown; ++row) {
        // A table's heading follows an empty line.
        attrset(row != 0 && lines[row - 1].empty() ? A_REVERSE : A_NORMAL);
        mvaddnstr(static_cast<int>(row), 0, lines[row].c_str(), COLS);
    }
    attrset(A_NORMAL);
    if (shown != lines.size())
        mvaddnstr(LINES - 1, 0, ("and " + std::to_string(lines.size() - shown) + " more lines").c_str(), COLS);
    refresh();
}

}  // namespace

Result<Screen> Screen::open() {
    (void)std::setlocale(LC_CTYPE, "");
    Terminal terminal{
        isatty(STDIN_FILENO) != 0 && isatty(STDOUT_FILENO) != 0 ? newterm(nullptr, stdout, stdin) : nullptr,
        [](screen* made) {
            endwin();
            delscreen(made);
        }};
    if (!terminal)
        return Failure{Error{Cause::bad_usage, ENOTTY, "top needs a terminal that $TERM describes: use `pvroce stat`"}};
    cbreak();
    noecho();
    curs_set(0);
    return Screen{std::move(terminal)};
}

bool Screen::show(const std::vector<std::string>& lines, Duration time) {
    for (const Time end = Clock::now() + time; Clock::now() < end;) {
        draw(lines);
        timeout(static_cast<int>(
            std::max<long>(std::chrono::ceil<std::chrono::milliseconds>(end - Clock::now()).count(), 0)));
        if (getch() == 'q' || isatty(STDIN_FILENO) == 0) return false;
    }
    return true;
}

}  // namespace pvroce::apps
