find_package(nlohmann_json REQUIRED)

causeway_library(report
  SOURCES charts.cpp cost.cpp csv.cpp dates.cpp html.cpp json_lines.cpp numbers.cpp output_file.cpp
          records.cpp slo.cpp table.cpp
  PUBLIC causeway_base
  PRIVATE causeway_checkpoint causeway_text nlohmann_json::nlohmann_json)
