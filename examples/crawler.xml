<mujoco model="crawler">
  <option timestep="0.01" integrator="implicitfast"/>
  <default>
    <joint axis="0 1 0"/>
    <geom type="capsule" size="0.03" friction="0.3" rgba="0.2 0.4 0.7 1"/>
    <motor gear="12" ctrlrange="-1 1"/>
  </default>
  <worldbody>
    <light pos="0 -2 4" directional="true" dir="0 0.5 -1"/>
    <geom name="floor" type="plane" size="100 2 1" rgba="0.8 0.8 0.8 1"/>
    <body name="sled" pos="0 0 0.05">
      <camera name="track" mode="trackcom" pos="0 -2 0.6" xyaxes="1 0 0 0 0.25 1"/>
      <joint name="forward" type="slide" axis="1 0 0"/>
      <joint name="up" type="slide" axis="0 0 1"/>
      <joint name="pitch"/>
      <geom size="0.05" fromto="-0.2 0 0 0.2 0 0" mass="2"/>
      <body name="arm" pos="0.2 0 0">
        <joint name="shoulder" range="-90 20" damping="1" armature="0.05"/>
        <geom fromto="0 0 0 0.25 0 0"/>
        <body name="hand" pos="0.25 0 0">
          <joint name="elbow" range="0 140" damping="1" armature="0.05"/>
          <geom fromto="0 0 0 0.25 0 0" friction="1.5"/>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor joint="shoulder"/>
    <motor joint="elbow"/>
  </actuator>
</mujoco>
