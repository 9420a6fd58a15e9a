programs = ['pvroce', 'pvroced', 'pvroce-9p', 'pvroce-bench']
foreach name : programs
  install_man(name + '.1')
  install_data('completion.bash', rename: name, install_dir: get_option('datadir') / 'bash-completion/completions')
endforeach

configure_file(
  input: 'pvroced@.service.in',
  output: 'pvroced@.service',
  configuration: {'bindir': get_option('prefix') / get_option('bindir')},
  install_dir: 'lib/systemd/system',
)

manual_dir = get_option('datadir') / 'doc/pvroce'
install_data('../README.md', '../CONTRIBUTING.md', install_dir: manual_dir)
install_subdir('../docs', install_dir: manual_dir)
install_subdir('../examples', install_dir: manual_dir)
