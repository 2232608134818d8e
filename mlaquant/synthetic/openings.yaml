# What a model's own text starts from. Each $name is replaced by a draw from that list, $number by a number, and $word
# by a word of the model's vocabulary. `held_out` is for validation, and shares no line with `calibration`.
calibration:
  systems:
    - You are a helpful assistant.
    - Answer with care, and in detail.
    - You are an expert on $topic.
    - You are a senior $language developer.
    - Think before you answer.
    - You are a patient tutor.
    - Reply in the user's language.
    - Be accurate and direct.
    - You write for $reader.
  questions:
    - Explain $topic to $reader.
    - What do people most often get wrong about $topic?
    - Give me a short history of $topic, with names and dates.
    - How are $topic and $topic connected?
    - Who shaped $topic most? Tell me about that person's life.
    - What does "$word" mean, and where does it come from?
    - Write a story in which the words "$word" and "$word" matter.
    - Write a news report from $place about $topic.
    - I have four days in $place. Plan them, with a budget in a table.
    - Draft an email that asks my landlord to fix the heating. It has been $number hours.
    - Write a poem about $place, then say what its images mean.
    - Write a dialogue in which two friends disagree about $topic.
    - i cant sleep and my exam on $topic is tomorrow, what do i do
    - Make five multiple-choice questions on $topic, with the answers.
    - What can I cook with lentils, two eggs and whatever is typical of $place?
    - "Review this claim, and give the evidence on both sides: $topic has changed more since 1950 than ever before."
    - Write $program in $language.
    - Write $program in $language, with tests. Code only.
    - Design $program. Weigh two approaches, then implement one in $language.
    - Show $program in $language, then port it to $language.
    - Write a documented $language class called $word.
    - "Why does this fail, and how do I fix it?\n```python\ndef mean(xs):\n    return sum(xs) / len(xs)\nprint(mean(x for x in range($number)))\n```"
    - "My build stops with `undefined reference to '$word'`. What should I check?"
    - Write an SQL schema for data on $topic, and three queries with joins.
    - Write a Dockerfile and a CI configuration for $program in $language.
    - Give $number facts about $place as JSON, with the keys "fact", "year" and "source".
    - Solve $number x^2 - $number x - $number = 0. Show each step.
    - A tank of $number litres fills at $number litres an hour, and leaks 3% of that. When is it full? Think step by step.
    - Find the greatest common divisor of $number and $number, and write it as a combination of them.
    - Prove that $theorem.
    - Prove that $theorem. Then check each step, and look for a second proof.
    - Integrate x^2 exp(-$number x) from 0 to infinity, in LaTeX.
    - Two dice are thrown $number times. How likely is at least one double six? Reason it through.
    - How many whole numbers below $number$number have no repeated digit? Take your time, and verify the count.
    - A mass of $number kg slides down a slope of 30 degrees with friction 0.2. Derive its speed after $number metres.
    - Five people sit in a row. Ana is left of Bo, Cy is at no end, and Di is beside neither Ana nor Eli. List every seating, reasoning at length.
    - Estimate from first principles how much water $place uses in a day.
    - 请详细介绍一下中国古代的科举制度及其影响。
    - 用 $language 实现一个线程安全的缓存，并解释思路。
    - 甲乙两地相距 $number 公里，两车相向而行，时速分别为 $number 和 $number 公里，多久相遇？请逐步推理。
    - 请用中文写一篇关于“$word”的短文。
    - 请用中文解释：$topic
    - 日本の四季と食文化の関係について詳しく教えてください。
    - 다음 주제를 한국어로 설명해 주세요. $topic
    - "Erkläre mir bitte ausführlich auf Deutsch: $topic."
    - Quelles sont les causes de l'inflation, et comment la combattre ?
    - Escribe en español un cuento que ocurra en $place.
    - Quais são as vantagens e os riscos da energia nuclear?
    - Расскажи подробно, как устроена иммунная система человека.
    - اشرح لي كيف تتكون الأمطار ولماذا تختلف من منطقة إلى أخرى.
    - भारत में मानसून का खेती पर क्या असर पड़ता है?
    - Write a paragraph on $topic, and translate it into Italian, Turkish and Vietnamese.
  # A tool's name, its arguments, and a request that calls for it.
  tools:
    - [get_weather, [city, date], "Will I need an umbrella in $place tomorrow?"]
    - [search_web, [query], "Find the latest research on $topic."]
    - [run_shell, [command], "Which files in this repository mention $word?"]
    - [write_file, [path, content], "Create $program in $language, and save it."]
  documents:
    - "$topic\n\n"
    - The history of $topic
    - $place is
    - $name (born
    - $name was a
    - In 19$number, the
    - In 18$number, $name
    - "$place (AP) -"
    - Officials in $place said on
    - "\"We did not expect it,\" $name told"
    - The season began with
    - After the war,
    - The company was founded in
    - "Review: the new"
    - Researchers who study $topic have
    - "Abstract\n\nWe study"
    - "Chapter $number\n\n"
    - The $word was a
    - "Posted by $name on"
    - The court held that
    - "Q: How do I"
    - "Theorem $number. Let"
    - 近年来，
    - 第$number章
    - Die Geschichte der
    - Selon une étude
    - El gobierno de
    - В начале века
  code:
    - "# $word\n\n## Installation"
    - "\"\"\"$word"
    - "import os\nimport"
    - "class $word("
    - def $word
    - "    def _$word(self"
    - "#!/usr/bin/env"
    - "#include <"
    - "package $word;\n\n"
    - "pub fn $word"
    - export function $word
    - "<div class=\"$word"
    - "{\n  \"$word\":"
  name: [
    Mary, John, Ahmed, Elizabeth, Carlos, Wei, Robert, Ingrid, Kwame, Sir Thomas, Yuki, Anna, George, Priya, Pierre, David,
  ]
  topic: [
    plate tectonics, the Roman Republic, vaccines, jazz, central banks, black holes, contract law, photosynthesis, chess,
    the Silk Road, neural networks, coral reefs, opera, railways, gene editing, the Cold War, football, Buddhism,
    cryptography, Gothic cathedrals, diabetes, elections, batteries, silent films, bird migration, the printing press,
    stock markets, quantum mechanics, the Ottoman Empire, ethics, video games, farming, aviation, the modern novel,
    organic chemistry, hurricanes, operating systems, human memory, sailing ships, taxes, pop music, linguistics,
    dinosaurs, television, statistics, trade unions, surgery, painting,
  ]
  place: [
    Lisbon, Kenya, Osaka, Peru, Chicago, Scotland, Mumbai, Egypt, Sydney, Poland, Chengdu, Texas, Istanbul, Norway,
    Lagos, Quebec, Vietnam, Sicily, Mexico City, London,
  ]
  reader: [a child, a first-year student, a specialist, a busy manager, a sceptic, a journalist]
  language: [Python, Python, Python, JavaScript, TypeScript, C, C++, Rust, Go, Java, C#, Bash, Kotlin, Ruby]
  program: [
    an LRU cache, a parser for arithmetic expressions, a rate limiter, a small HTTP server, Dijkstra's algorithm,
    a tool that finds duplicate files, a thread pool, a Sudoku solver, a CSV reader, a balanced search tree,
    a matrix library, a chat client, a log analyser, a job scheduler, a text diff, a login form, a plugin loader,
    a training loop for a classifier,
  ]
  theorem: [
    there are infinitely many primes, the square root of 3 is irrational, every bounded monotone sequence converges,
    a tree with n vertices has n - 1 edges, a real symmetric matrix has real eigenvalues, the harmonic series diverges,
    a group of prime order is cyclic, the medians of a triangle meet in one point,
  ]
held_out:
  questions:
    - Teach me the basics of $topic.
    - Which open problems remain in $topic, and why are they hard?
    - Compare $topic with $topic in a table, then sum it up.
    - Describe an ordinary day of someone who works in $topic.
    - Tell a fable about a fox who discovers $topic.
    - Compose a speech that persuades a town council to fund $topic.
    - Suggest a six-week course on $topic.
    - Implement $program using $language, and walk me through it.
    - I need $program. Please use $language, and handle errors.
    - Which edge cases matter for $program? Cover them with $language unit tests.
    - A shop sells $number pens a day at $number cents, and raises the price by 15%. Work out the new weekly income.
    - Work out the sum of all multiples of 7 under $number$number, and justify the formula.
    - Differentiate ln($number x^3 + $number), and locate its extrema.
    - An urn holds $number red and $number blue balls. Three are drawn. What are the odds that all match?
    - 为什么天空是蓝色的，而晚霞是红色的？
    - 怎样才能养成长期阅读的习惯？请给出具体建议。
    - Wie funktioniert eine Wärmepumpe, und wann lohnt sie sich?
    - ¿Cómo influyó el comercio marítimo en las ciudades del Mediterráneo?
    - Raconte la vie d'un gardien de phare au siècle dernier.
    - 初めて一人暮らしをする人へのアドバイスをください。
  documents:
    - A beginner's guide to $topic
    - Few people realise that $topic
    - "Lecture notes on $topic\n"
    - "# This module provides $program\n"
    - "    for $word in"
  topic: [
    beekeeping, glaciers, map making, insurance, sleep science, ceramics, bridge building, archaeology, radio astronomy,
    public libraries, fermentation, sign languages, forestry, game theory, water supply, puppet theatre,
  ]
  language: [Python, JavaScript, C++, Go, Rust, Swift]
  program: [
    a Bloom filter, a Markdown table formatter, a retry helper with backoff, a prefix tree, an interval merger,
    a converter for Roman numerals, a ring buffer, a topological sort,
  ]
