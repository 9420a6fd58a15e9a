subdir('pvroced')
subdir('pvroce')
subdir('pvroce-9p')
subdir('pvroce-bench')
