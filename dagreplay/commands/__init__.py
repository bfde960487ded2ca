"""The commands that compose several layers. Each is also the public function of that name."""
